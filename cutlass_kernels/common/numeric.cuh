// Element types, and loads and stores of tensors whose dtype is a run-time argument.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#define MOE_DEVICE __device__ __forceinline__
// For long lambdas: a real call would spill its arguments, and serialise any WGMMA around it.
#define MOE_INLINE __attribute__((always_inline))

namespace moe {

using bf16 = __nv_bfloat16;
using fp16 = __half;
using i64 = long long;
using u64 = unsigned long long;
using u32 = unsigned;

// The codes are those of DTYPE_CODES in kernels/source.py.
enum class Dtype : int { kFloat32, kBfloat16, kFloat16, kInt32, kInt64 };

template <class T>
inline constexpr bool kIsBf16 = false;
template <>
inline constexpr bool kIsBf16<bf16> = true;

__host__ __device__ constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

MOE_DEVICE int clamp(int value, int low, int high) { return min(max(value, low), high); }

// Divides in one multiplication, as long as a dividend times `value` is below 2^31.
struct alignas(8) Divisor {
  u32 value, inverse;

  static MOE_DEVICE Divisor of(u32 value) { return {value, 0x7fffffff / max(value, 1u) + 1}; }
  MOE_DEVICE u32 quotient(u32 dividend) const { return __umulhi(2 * dividend, inverse); }
  MOE_DEVICE u32 remainder(u32 dividend) const { return dividend - quotient(dividend) * value; }
};

MOE_DEVICE float load_float(const void* data, i64 index, Dtype dtype) {
  if (dtype == Dtype::kFloat32) return static_cast<const float*>(data)[index];
  const unsigned short bits = static_cast<const unsigned short*>(data)[index];
  return dtype == Dtype::kBfloat16 ? __uint_as_float(u32(bits) << 16) : __half2float(__ushort_as_half(bits));
}

MOE_DEVICE void store_float(void* data, i64 index, Dtype dtype, float value) {
  if (dtype == Dtype::kFloat32) {
    static_cast<float*>(data)[index] = value;
  } else if (dtype == Dtype::kBfloat16) {
    static_cast<bf16*>(data)[index] = bf16(value);
  } else {
    static_cast<fp16*>(data)[index] = fp16(value);
  }
}

MOE_DEVICE i64 load_integer(const void* data, i64 index, Dtype dtype) {
  return dtype == Dtype::kInt64 ? static_cast<const i64*>(data)[index] : static_cast<const int*>(data)[index];
}

// The index at `at`, or -1 if it lies outside [0, limit).
MOE_DEVICE int load_index(const void* data, i64 at, Dtype dtype, int limit) {
  const i64 index = load_integer(data, at, dtype);
  return u64(index) < u64(limit) ? int(index) : -1;
}

// Rounds two values into one register, `low` first.
template <class Element>
MOE_DEVICE u32 pack(float low, float high) {
  if constexpr (kIsBf16<Element>) {
    const __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
    return reinterpret_cast<const u32&>(pair);
  } else {
    const __half2 pair = __floats2half2_rn(low, high);
    return reinterpret_cast<const u32&>(pair);
  }
}

MOE_DEVICE float sigmoid(float x) { return 1.0f / (1.0f + expf(-x)); }

}  // namespace moe
