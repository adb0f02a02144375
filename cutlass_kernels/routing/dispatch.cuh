// ids [slots] -> offsets [experts + 1], and the stable order of the slots by expert in both directions.
//
// A counting sort. Each block owns a run of slots, and each of its warps a run of those. A block must know how many
// slots each expert has, in all and before its own. It counts few slots itself. For many, a first launch (`count_only`)
// writes each block's histogram, and the second starts by summing them. No block waits for another.
// Ids outside [0, experts) get no row.
#pragma once

#include "common/grid.cuh"
#include "common/lanes.cuh"

namespace moe {

template <class>
struct Dispatch {
  struct Args {
    const void* ids;
    int* block_counts;  // [blocks, experts], or null if each block counts all slots
    int* offsets;
    int* sources;  // [slots]: each row's slot / divisor, and -1 past the last row
    int* rows;     // [slots]: each slot's row, or -1
    Counters counters;
    Dtype ids_dtype;
    int slots, experts, divisor;
    int slots_per_warp;  // a multiple of 32
    int count_only;
  };

  // Calls `visit(slot, expert)` in all lanes for the slots of this warp, in order; slots past the end have expert -1.
  template <class Visit>
  static MOE_DEVICE void for_each_slot(const Args& args, Visit visit) {
    const i64 first = (i64(blockIdx.x) * (blockDim.x / 32) + threadIdx.x / 32) * args.slots_per_warp;
    const i64 end = min(first + args.slots_per_warp, i64(args.slots));
#pragma unroll 4
    for (i64 start = first; start < end; start += 32) {
      const i64 slot = start + lane_index();
      visit(slot, slot < end ? load_index(args.ids, slot, args.ids_dtype, args.experts) : -1);
    }
  }

  // Adds up all blocks' histograms into `totals`, and those of the blocks before this one into `starts`.
  static MOE_DEVICE void sum_blocks(const Args& args, int* totals, int* starts) {
    const int slices = max(1, int(blockDim.x) / args.experts);
    for (int i = threadIdx.x; i < slices * args.experts; i += blockDim.x) {
      const int expert = i % args.experts;
      int total = 0, before = 0;
#pragma unroll 8
      for (int block = i / args.experts; block < gridDim.x; block += slices) {
        const int count = args.block_counts[block * args.experts + expert];
        total += count;
        before += block < blockIdx.x ? count : 0;
      }
      atomicAdd(&totals[expert], total);
      atomicAdd(&starts[expert], before);
    }
  }

  static MOE_DEVICE void count_all(const Args& args, int* totals, int* starts) {
    constexpr int kAtOnce = 8;
    const int first = blockIdx.x * (blockDim.x / 32) * args.slots_per_warp;
    for (int start = threadIdx.x; start < args.slots; start += kAtOnce * blockDim.x) {
      int experts[kAtOnce];
      const auto load_as = [&](Dtype known) {
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) {
          const int slot = start + i * blockDim.x;
          experts[i] = load_index(args.ids, min(slot, args.slots - 1), known, slot < args.slots ? args.experts : 0);
        }
      };
      args.ids_dtype == Dtype::kInt64 ? load_as(Dtype::kInt64) : load_as(Dtype::kInt32);
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (experts[i] < 0) continue;
        atomicAdd(&totals[experts[i]], 1);
        if (start + i * blockDim.x < first) atomicAdd(&starts[experts[i]], 1);
      }
    }
  }

  static MOE_DEVICE void run(const Args& args) {
    extern __shared__ int tables[];  // [2 + warps, experts]
    __shared__ int warp_sums[32];
    const int experts = args.experts, warps = blockDim.x / 32;
    int* totals = tables;
    int* starts = tables + experts;
    int* warp_counts = tables + 2 * experts;
    int* mine = args.count_only ? totals : warp_counts + threadIdx.x / 32 * experts;
    let_next_kernel_start();
    for (int i = threadIdx.x; i < (args.count_only ? 1 : 2 + warps) * experts; i += blockDim.x) tables[i] = 0;
    __syncthreads();
    wait_for_previous_kernel();

    for_each_slot(args, [&](i64, int expert) {
      if (expert >= 0) atomicAdd(&mine[expert], 1);
    });
    if (args.count_only) {
      __syncthreads();
      for (int e = threadIdx.x; e < experts; e += blockDim.x) args.block_counts[blockIdx.x * experts + e] = totals[e];
      return;
    }
    if (gridDim.x > 1) args.block_counts ? sum_blocks(args, totals, starts) : count_all(args, totals, starts);
    args.counters.clear();
    __syncthreads();

    int placed = 0;
    for (int first = 0; first < experts; first += blockDim.x) {
      const int expert = first + threadIdx.x;
      int total = 0;
      if (expert < experts) {
#pragma unroll 8
        for (int warp = 0; warp < warps; ++warp) {
          const int count = warp_counts[warp * experts + expert];
          warp_counts[warp * experts + expert] = total;
          total += count;
        }
        if (gridDim.x > 1) total = totals[expert];
      }
      const Prefix prefix = block_prefix_sum(total, warp_sums);
      if (expert < experts) {
        starts[expert] += placed + prefix.before;
        if (blockIdx.x == 0) args.offsets[expert] = placed + prefix.before;
      }
      placed += prefix.total;
      __syncthreads();
    }
    if (blockIdx.x == 0 && threadIdx.x == 0) args.offsets[experts] = placed;

    for_each_slot(args, [&](i64 slot, int expert) {
      const u32 same = __match_any_sync(kAllLanes, expert);
      const int below = __popc(same & ((1u << lane_index()) - 1));
      const int row = expert >= 0 ? starts[expert] + mine[expert] + below : -1;
      __syncwarp();
      if (expert >= 0 && below == 0) mine[expert] += __popc(same);
      __syncwarp();
      if (expert >= 0) args.sources[row] = int(slot) / args.divisor;
      if (slot < args.slots) args.rows[slot] = row;
      if (slot < args.slots && slot >= placed) args.sources[slot] = -1;
    });
  }
};

}  // namespace moe
