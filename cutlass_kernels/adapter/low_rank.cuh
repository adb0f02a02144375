// An adapter's share of a GEMM, scale * B (A x), as one warp multiplies it, straight from global memory.
//
// Shrinking gives a row's thin values, scale * A x, and expanding adds B times those to the GEMM's sums. Both go by
// chunks of 16 ranks. The factors and the thin values are rounded to Element, and the sums are fp32.
#pragma once

#include <cute/util/type_traits.hpp>

#include "common/copies.cuh"
#include "common/mma.cuh"

namespace moe {

inline constexpr int kChunkRanks = 16;

// [experts, rank, width], whose rows are contiguous and start on 16-byte boundaries.
struct Factor {
  const void* data;
  i64 expert_stride;  // in values, as is the next
  int rank_stride;

  template <class Value>
  MOE_DEVICE const Value* row(int expert, int rank) const {
    return static_cast<const Value*>(data) + expert * expert_stride + i64(rank) * rank_stride;
  }
};

template <class Element>
struct LowRank {
  Factor a, b;        // b's width is the GEMM's weight rows
  const int* owners;  // with an expert cache, the expert in each place
  uint2* thin;        // [rows, chunks, 4]: in each of a quad's lanes, its part of the MMA's B fragment
  float scale;
  int rank;         // 0 if this GEMM has no factors
  int wide;         // whether they are fp32
  int interleaved;  // whether b's gate and up columns alternate

  MOE_DEVICE int chunks() const { return u32(rank + kChunkRanks - 1) / kChunkRanks; }
  MOE_DEVICE int expert(int place) const { return owners ? owners[place] : place; }

  // In b, of the gate (0) or the up (1) of one of the GEMM's `columns`.
  MOE_DEVICE int gated_row(int half, int column, int columns) const {
    return interleaved ? 2 * column + half : half * columns + column;
  }

  // Calls `visitor` with a value of the factors' type.
  template <class Visitor>
  MOE_DEVICE auto visit(Visitor visitor) const {
    return wide ? visitor(float{}) : visitor(Element{});
  }

  MOE_DEVICE const void* address(const Factor& factor, int expert, int rank, int column) const {
    return visit([&](auto value) -> const void* { return factor.row<decltype(value)>(expert, rank) + column; });
  }

  // A lane's values of a chunk of b, for its rows `top` and `bottom`. Past the last rank it repeats that one, where the
  // thin values are zero. Nothing waits for them before `to_fragment`.
  MOE_DEVICE void fetch_b(u32 (&bits)[8], int expert, int chunk, int top, int bottom) const {
    visit([&](auto value) MOE_INLINE {
      using Bits = cute::conditional_t<sizeof(value) == 4, u32, unsigned short>;
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int at = chunk * kChunkRanks + i / 4 * 8 + lane_index() % 4 * 2 + i % 2;
        bits[i] = __ldca(b.row<Bits>(expert, min(at, rank - 1)) + (i / 2 % 2 ? bottom : top));
      }
    });
  }

  // The MMA's A fragment.
  MOE_DEVICE void to_fragment(u32 (&fragment)[4], const u32 (&bits)[8]) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const u32 low = bits[2 * i], high = bits[2 * i + 1];
      fragment[i] = wide ? pack<Element>(__uint_as_float(low), __uint_as_float(high)) : __byte_perm(low, high, 0x5410);
    }
  }

  // Adds this warp's part of the depth, which kWarps share, for kOctets times eight rows. A lane takes eight values at
  // a time, in the same order from both operands, and has kBytes of each of a's rows on their way at once.
  //
  // `load(vectors, octet, columns)` gives this lane's row of the octet at those columns, or zeros past the depth. If it
  // returns false, so does this.
  template <int kWarps, int kBytes, int kOctets, class Load>
  MOE_DEVICE bool shrink(float (&sums)[kOctets][4], int expert, int chunk, int depth, Load load) const {
    return visit([&](auto value) MOE_INLINE {
      using Value = decltype(value);
      struct alignas(16) Eight {
        Value values[8];
      };
      constexpr int kVectors = kBytes / sizeof(Eight);
      const int lane = lane_index(), first_rank = chunk * kChunkRanks + lane / 4;
      const Value* rows[2] = {a.row<Value>(expert, min(first_rank, rank - 1)),
                              a.row<Value>(expert, min(first_rank + 8, rank - 1))};
#pragma unroll 1
      for (int first = threadIdx.x / 32 * kVectors * 32; first < depth; first += kWarps * kVectors * 32) {
        int columns[kVectors];
        Eight factors[kVectors][2];
        uint4 inputs[kOctets][kVectors];
#pragma unroll
        for (int v = 0; v < kVectors; ++v) {
          columns[v] = first + 32 * v + lane % 4 * 8;
#pragma unroll
          for (int i = 0; i < 2; ++i)
            factors[v][i] = *reinterpret_cast<const Eight*>(rows[i] + min(columns[v], depth - 8));
        }
#pragma unroll
        for (int octet = 0; octet < kOctets; ++octet) {
          if (!load(inputs[octet], octet, columns)) return false;
        }
#pragma unroll
        for (int i = 0; i < 2 * kVectors; ++i) {
          u32 fragment[4];
#pragma unroll
          for (int j = 0; j < 4; ++j) {
            const Value* pair = factors[i / 2][j % 2].values + i % 2 * 4 + j / 2 * 2;
            fragment[j] = sizeof(Value) == 2 ? *reinterpret_cast<const u32*>(pair) : pack<Element>(pair[0], pair[1]);
          }
#pragma unroll
          for (int octet = 0; octet < kOctets; ++octet) {
            const uint4& input = inputs[octet][i / 2];
            mma_sync<Element>(sums[octet], fragment, i % 2 ? input.z : input.x, i % 2 ? input.w : input.y);
          }
        }
      }
      return true;
    });
  }

  // An octet's thin values, from each warp's sums.
  template <int kWarps>
  MOE_DEVICE uint2 thin_values(const float4 (*parts)[32], int chunk) const {
    float4 sum = {};
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) {
      const float4 part = parts[warp][lane_index()];
      sum = {sum.x + part.x, sum.y + part.y, sum.z + part.z, sum.w + part.w};
    }
    const int ranks = rank - chunk * kChunkRanks - lane_index() / 4;
    return {transposed(ranks > 0 ? pack<Element>(scale * sum.x, scale * sum.y) : 0),
            transposed(ranks > 8 ? pack<Element>(scale * sum.z, scale * sum.w) : 0)};
  }
};

}  // namespace moe
