// Brings some columns of a GEMM's input into shared memory for the strip kernel, quantised if its weights are FP8.
//
// Activations pass from block to block with their bits inverted, through memory that an earlier kernel cleared. So each
// word is its own ready flag: a zero would be two NaNs that no rounding gives.
#pragma once

#include "formats/format.cuh"

namespace moe {

MOE_DEVICE void publish(u32* to, u32 pair) {
  asm volatile("st.relaxed.gpu.global.b32 [%0], %1;" ::"l"(to), "r"(~pair) : "memory");
}

// The columns of an input that one task needs.
struct alignas(16) Window {
  Divisor vectors;  // of 8 values, in a row; those past the input's end become zeros
  int stride;       // in shared memory
};

struct InputPlace {
  int row, column;
  bool wanted;
};

// Loads eight values of a GEMM's input from each `place_of(i)`, or zeros if they are not wanted or lie past its end.
// Whole warps call this. With kPublished, it returns false if it has waited for a while and not all shares are
// `claimed`.
template <bool kPublished, int kAtOnce, class PlaceOf>
MOE_DEVICE bool load_input(uint4 (&loaded)[kAtOnce], const Gemm& gemm, const int* claimed, PlaceOf place_of) {
  constexpr int kPatience = 16;
  const char* from[kAtOnce];
  bool waits[kAtOnce];
#pragma unroll
  for (int i = 0; i < kAtOnce; ++i) {
    const InputPlace place = place_of(i);
    waits[i] = place.wanted && place.column < gemm.depth;
    from[i] = indexed(indexed(gemm.input, place.column, 2), place.row, gemm.in_stride);
    loaded[i] = kPublished ? uint4{~0u, ~0u, ~0u, ~0u} : waits[i] ? *reinterpret_cast<const uint4*>(from[i]) : uint4{};
  }
  if constexpr (kPublished) {
    bool missing = true;
#pragma unroll 1
    for (u32 tries = 1; missing; ++tries) {
      if (tries % kPatience == 0 && uniform(*const_cast<const volatile int*>(claimed)) < gridDim.x) return false;
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        uint4& v = loaded[i];
        if (!waits[i]) continue;
        asm volatile("ld.relaxed.gpu.global.v4.b32 {%0, %1, %2, %3}, [%4];"
                     : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                     : "l"(from[i])
                     : "memory");
      }
      missing = false;
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const uint4& v = loaded[i];
        missing |= waits[i] = min(min(v.x, v.y), min(v.z, v.w)) == 0;
      }
      missing = __any_sync(kAllLanes, missing);
    }
#pragma unroll
    for (uint4& v : loaded) v = {~v.x, ~v.y, ~v.z, ~v.w};
  }
  return true;
}

// Whole warps call this; `thread` counts their `threads`. `ids` is null, or negative for the rows that nobody
// publishes. It returns what `load_input` does.
template <class Element, class Format, bool kPublished>
MOE_DEVICE bool stage_input(char* staged, const Gemm& gemm, const Window window, int first_column, const short* ids,
                            const int* claimed, int thread, int threads) {
  constexpr int kAtOnce = kPublished ? 4 : 2;
  const u32 all = gemm.in_rows * window.vectors.value;
#pragma unroll 1
  for (u32 first = thread; first - lane_index() < all; first += kAtOnce * threads) {
    const auto place_of = [&](int i) {
      const u32 index = first + i * threads, row = window.vectors.quotient(index);
      const u32 column = first_column + 8 * window.vectors.remainder(index);
      return InputPlace{int(row), int(column), index < all && (!ids || ids[row] >= 0)};
    };
    uint4 loaded[kAtOnce];
    if (!load_input<kPublished>(loaded, gemm, claimed, place_of)) return false;
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const u32 index = first + i * threads, column = 8 * window.vectors.remainder(index);
      if (index - lane_index() >= all) break;
      const uint4 v = loaded[i];
      char* row = staged + window.vectors.quotient(index) * window.stride;
      if constexpr (Format::kFp8Tokens) {
        Format::template quantize<Element, 1>({v}, row, column, 8 * window.vectors.value, index < all);
      } else if (index < all) {
        *reinterpret_cast<uint4*>(row + 2 * column) = v;
      }
    }
  }
  return true;
}

}  // namespace moe
