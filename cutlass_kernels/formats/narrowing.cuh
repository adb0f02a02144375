// The two passes that come before a GEMM in one of fp8_tokens.cuh's formats.
#pragma once

#include "formats/fp8_tokens.cuh"

namespace moe {

// A plane of scales [experts, groups, rows] -> the inverse of each row's unit [experts, rows]. A lane takes 8 rows, and
// a block's warps divide the groups.
template <class C>
struct FindUnits {
  using Format = typename C::Format;
  static constexpr int kWarps = C::kThreads / 32;
  static_assert(C::kThreads == 32 * 8);

  struct alignas(8 * sizeof(typename Format::Stored)) Octet {
    typename Format::Stored values[8];
  };

  struct Args {
    const Octet* scales;
    float* inverses;
    int octets;  // of rows, in an expert
    int all_octets, depth, early;
  };

  static MOE_DEVICE void run(const Args& args) {
    __shared__ u32 tops[kWarps][8][33];
    const Early early(args.early);
    const int octet = min(int(blockIdx.x * 32 + lane_index()), args.all_octets - 1), warp = threadIdx.x / 32;
    const int groups = args.depth / Format::kGroup;
    const Octet* scales = args.scales + i64(octet / args.octets) * groups * args.octets + octet % args.octets;
    u32 top[8] = {};
#pragma unroll 8
    for (int group = warp; group < groups; group += kWarps) {
      const Octet loaded = scales[i64(group) * args.octets];
#pragma unroll
      for (int i = 0; i < 8; ++i) top[i] = max(top[i], Format::magnitude(loaded.values[i]));
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) tops[warp][i][lane_index()] = top[i];
    __syncthreads();
    u32 largest = 0;
#pragma unroll
    for (int w = 0; w < kWarps; ++w) largest = max(largest, tops[w][threadIdx.x % 8][threadIdx.x / 8]);
    const u32 binade = max(bit_cast<u32>(Format::as_float(largest)) & 0x7f800000, bit_cast<u32>(0x1p-100f));
    const i64 row = i64(blockIdx.x) * C::kThreads + threadIdx.x;
    if (row / 8 < args.all_octets) args.inverses[row] = inverse_power(bit_cast<float>(binade) * Format::kUnit);
    early.end();
  }
};

// Rows of `width` -> quantised tokens. A thread takes runs of 32 values, and holds its first while the block finds each
// row's largest value.
template <class C>
struct NarrowTokens {
  using Element = typename C::Element;
  struct alignas(16) Run {
    uint4 vectors[4];
  };

  struct Args {
    const Element* x;
    char* out;
    const int* offsets;  // unless null, the rows are only those of its `experts`
    i64 stride;
    int rows, width, experts;
    int lanes, each;  // threads a row, in fours, and rows a block
    int early;
  };

  // In four lanes, which hold a block of 128: lane j comes to hold the j-th MMA's values.
  static MOE_DEVICE void store(char* to, const Run& run, float inverse) {
    u32 words[2][4];  // [half of an MMA's depth][the MMA, and then the run]
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const auto value = [&](int b) {
        return float(reinterpret_cast<const Element*>(&run)[C::Format::channel(i / 4 * 4 + b) + i % 4 * 2]);
      };
      words[i / 4][i % 4] =
          Fp8::round_pair(value(0), value(1), inverse) | u32(Fp8::round_pair(value(2), value(3), inverse)) << 16;
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int distance = 1 + i / 2, low = i % 2 * (3 - distance);
        const bool upper = threadIdx.x & distance;
        u32 &first = words[half][low], &second = words[half][low + distance];
        const u32 got = __shfl_xor_sync(0xfu << (lane_index() & 28), upper ? first : second, distance);
        first = upper ? got : first, second = upper ? second : got;
      }
      reinterpret_cast<uint4*>(to)[half] = {words[half][0], words[half][1], words[half][2], words[half][3]};
    }
  }

  static MOE_DEVICE u32 largest(const Run& run) {
    return max(max(Fp8::largest(run.vectors[0]), Fp8::largest(run.vectors[1])),
               max(Fp8::largest(run.vectors[2]), Fp8::largest(run.vectors[3])));
  }

  static MOE_DEVICE void run(const Args& args) {
    __shared__ u32 tops[C::kThreads];
    tops[threadIdx.x] = 0;
    const Early early(args.early);
    const int place = threadIdx.x / args.lanes, lane = threadIdx.x % args.lanes,
              runs = Fp8::scales_offset(args.width) / 32;
    const int end = args.offsets ? args.offsets[args.experts] : args.rows;
    const i64 row = (args.offsets ? args.offsets[0] : 0) + i64(blockIdx.x) * args.each + place;
    const bool live = place < args.each && row < end;
    const Run* x = reinterpret_cast<const Run*>(args.x + row * args.stride);
    const auto load = [&](int i) { return live && 32 * i < args.width ? x[i] : Run{}; };
    const Run first = load(lane);
    u32 top = largest(first);
    for (int i = lane + args.lanes; live && i < runs; i += args.lanes) top = max(top, largest(load(i)));
    const u32 same = __match_any_sync(kAllLanes, place);
    top = __reduce_max_sync(same, top);
    __syncthreads();
    if (lane_index() == __ffs(same) - 1) atomicMax(&tops[place], top);
    __syncthreads();
    if (live) {
      const auto [scale, inverse] = Fp8::scale_for<Element>(tops[place]);
      char* out = args.out + row * (Fp8::scales_offset(args.width) + 128);
      store(out + 32 * lane, first, inverse);
      for (int i = lane + args.lanes; i < runs; i += args.lanes) store(out + 32 * i, load(i), inverse);
      if (lane == 0) *reinterpret_cast<float*>(out + Fp8::scales_offset(args.width)) = scale;
    }
    early.end();
  }
};

}  // namespace moe
