// Writes an adapter's thin values for the rows of a grouped GEMM, whose epilogue then expands them.
//
// A block takes one chunk of ranks for a piece of one expert's rows, and its warps divide the depth. The first blocks
// take each expert's first piece. Each of the others looks at a stretch of all rows as long as a piece, in which at
// most one further piece can begin. They go backwards, since L2 holds the rows that were written last.
//
// No block waits for another, and a row's bits do not depend on the other rows.
#pragma once

#include "adapter/low_rank.cuh"
#include "common/grid.cuh"

namespace moe {

// C holds Element and kOctets, the rows of a piece in eights.
template <class C>
struct Shrink {
  static constexpr int kWarps = C::kThreads / 32, kRows = 8 * C::kOctets, kBytes = 64;
  static_assert(C::kOctets <= kWarps);

  struct Args {
    LowRank<typename C::Element> low_rank;
    const char* input;
    const int* sources;  // each row's place in the input, or null for its own
    const int* offsets;  // [experts + 1], ascending
    u32 in_stride;       // in bytes
    int depth, experts;
  };

  struct Piece {
    int place, row, rows;
  };

  static MOE_DEVICE Piece find(const Args& args, int index, int count) {
    int place = index, stretch = 0;
    if (index >= args.experts) {
      stretch = (count - 1 - index) * kRows, place = 0;
#pragma unroll 4
      for (int expert = lane_index(); expert < args.experts; expert += 32) place += args.offsets[expert] < stretch;
      if ((place = __reduce_add_sync(kAllLanes, place) - 1) < 0) return {};
    }
    const int first = args.offsets[place], row = first + ceil_div(max(stretch - first, 0), kRows) * kRows;
    return {place, row, min(args.offsets[place + 1] - row, kRows)};
  }

  static MOE_DEVICE void run(const Args& args) {
    __shared__ float4 parts[C::kOctets][kWarps][32];
    const auto& low_rank = args.low_rank;
    const int chunks = low_rank.chunks(), chunk = blockIdx.x % chunks, lane = lane_index(), warp = warp_index();
    follow_previous_kernel();
    const Piece piece = find(args, blockIdx.x / chunks, gridDim.x / chunks);
    if (piece.rows <= 0) return;

    u32 rows[C::kOctets];
#pragma unroll
    for (int octet = 0; octet < C::kOctets; ++octet) {
      const int row = piece.row + min(8 * octet + lane / 4, piece.rows - 1);
      rows[octet] = args.sources ? args.sources[row] : row;
    }
    float sums[C::kOctets][4] = {};
    low_rank.template shrink<kWarps, kBytes>(
        sums, low_rank.expert(piece.place), chunk, args.depth, [&](auto& vectors, int octet, auto& columns) MOE_INLINE {
          const char* first = indexed(args.input + 2 * columns[0], rows[octet], args.in_stride);
#pragma unroll
          for (int v = 0; v < sizeof(vectors) / sizeof(uint4); ++v) {
            const bool exists = 8 * octet < piece.rows && columns[v] < args.depth;
            vectors[v] = exists ? __ldca(reinterpret_cast<const uint4*>(first) + 4 * v) : uint4{};
          }
          return true;
        });
#pragma unroll
    for (int octet = 0; octet < C::kOctets; ++octet) {
      parts[octet][warp][lane] = {sums[octet][0], sums[octet][1], sums[octet][2], sums[octet][3]};
    }
    __syncthreads();
    if (8 * warp >= piece.rows) return;
    const uint2 values = low_rank.template thin_values<kWarps>(parts[warp], chunk);
    const int row = 8 * warp + lane / 4;
    if (row < piece.rows) low_rank.thin[(i64(piece.row + row) * chunks + chunk) * 4 + lane % 4] = values;
  }
};

}  // namespace moe
