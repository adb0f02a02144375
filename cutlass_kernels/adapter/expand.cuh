// Adds an adapter's share to a consumer's tile in the tile kernel, from the thin values that shrink.cuh has written.
#pragma once

#include "adapter/low_rank.cuh"
#include "gemm/accumulators.cuh"
#include "gemm/barrier.cuh"
#include "gemm/problem.cuh"

namespace moe {

// What a thread needs of a chunk, for its first octets. A narrow tile has the registers to fetch its first chunk before
// the products, so that nothing waits for memory after them. Its tiles are short, and that wait would show.
template <int kTokens>
struct FetchedChunk {
  static constexpr bool kEarly = kHopper && kTokens <= 64;
  static constexpr int kOctets = kEarly ? 6 : 7;  // as registers allow
  u32 b[2][8];
  uint2 thin[kOctets];
};

// `column` is the consumer's first.
template <class Element, class Op, int kTokens>
struct Expand {
  using Chunk = FetchedChunk<kTokens>;

  const LowRank<Element>& low_rank;
  const Gemm& gemm;
  const Work& work;
  const int column;
  const u32 thread = thread_index_here() % kWarpgroupThreads;

  // In b, of a row of one of the consumer's blocks.
  MOE_DEVICE int row_of(int block, int row) const {
    row = min(Op::block_row(column, block) + row, (Op::kInterleaved ? 2 : 1) * gemm.columns - 1);
    return Op::kHalves ? low_rank.gated_row(block, row, gemm.columns) : row;
  }

  MOE_DEVICE void fetch_thin(Chunk& to, int chunk, int first_octet) const {
    const int token = 8 * first_octet + thread % 32 / 4, chunks = low_rank.chunks();
    const uint2* first = low_rank.thin + (i64(work.row + token) * chunks + chunk) * 4 + thread % 4;
#pragma unroll
    for (int i = 0; i < min(Chunk::kOctets, kTokens / 8 - first_octet); ++i) {
      const char* from = indexed(first, 8 * i * 4 * sizeof(uint2), chunks);
      to.thin[i] = 8 * i + token < work.rows ? __ldca(reinterpret_cast<const uint2*>(from)) : uint2{};
    }
  }

  MOE_DEVICE void fetch(Chunk& to, int chunk) const {
    const int expert = low_rank.expert(work.expert), top = thread / 32 * 16 + thread % 32 / 4;
    fetch_thin(to, chunk, 0);
#pragma unroll
    for (int block = 0; block < 2; ++block) {
      low_rank.fetch_b(to.b[block], expert, chunk, row_of(block, top), row_of(block, top + 8));
    }
  }

  // Before the tile's products.
  MOE_DEVICE void begin(Chunk& early) const {
    if constexpr (Chunk::kEarly) {
      if (low_rank.rank > 0) fetch(early, 0);
    }
    const int expert = low_rank.expert(work.expert), quads = 4 * low_rank.chunks();
#pragma unroll 1
    for (int rank = Chunk::kEarly * kChunkRanks + thread / 4; rank < low_rank.rank; rank += kWarpgroupThreads / 4) {
      prefetch_to_l1(low_rank.address(low_rank.b, expert, rank, row_of(thread % 2, thread / 2 % 2 * 32)));
    }
#pragma unroll 1
    for (int at = 16 * thread; at < work.rows * quads; at += 16 * kWarpgroupThreads) {
      prefetch_to_l1(low_rank.thin + i64(work.row) * quads + at);
    }
  }

  // The sums are kept in units of `unit`.
  MOE_DEVICE void add(Accumulators<kTokens>& sums, float unit, Chunk& fetched) const {
#pragma unroll 1
    for (int chunk = 0; chunk < low_rank.chunks(); ++chunk) {
      if (chunk > 0 || !Chunk::kEarly) fetch(fetched, chunk);
      u32 fragments[2][4];
      low_rank.to_fragment(fragments[0], fetched.b[0]), low_rank.to_fragment(fragments[1], fetched.b[1]);
#pragma unroll
      for (int octet = 0; octet < kTokens / 8; ++octet) {
        if (octet > 0 && octet % 2 == 0 && 8 * octet >= work.rows) break;
        if (octet > 0 && octet % Chunk::kOctets == 0) fetch_thin(fetched, chunk, octet);
        const uint2 thin = fetched.thin[octet % Chunk::kOctets];
#pragma unroll
        for (int block = 0; block < 2; ++block) {
          float *four = &sums.at(block, 0, octet, 0), product[4] = {};
          mma_sync<Element>(unit == 1.0f ? four : product, fragments[block], thin.x, thin.y);
#pragma unroll
          for (int i = 0; i < (unit == 1.0f ? 0 : 4); ++i) four[i] = fmaf(product[i], 1.0f / unit, four[i]);
        }
      }
    }
  }
};

}  // namespace moe
