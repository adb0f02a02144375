// An adapter's share of the strip kernel's routed GEMMs.
//
// For gate/up, a block shrinks x for each group that its strips belong to. For down, every block needs the thin values
// of all groups, so each job, a chunk of one group's, falls to one block. That shrinks the activations once they are
// published, and publishes the result in the same way. A block that waits too long for one does all the jobs itself,
// with the same bits. So it cannot hang if the other block is not running.
//
// The whole block calls each function.
#pragma once

#include "adapter/low_rank.cuh"
#include "strip/schedule.cuh"
#include "strip/staging.cuh"

namespace moe {

template <class C, class Kernel>
struct StripAdapter {
  using Element = typename C::Element;
  static constexpr int kWarps = C::kThreads / 32, kBytes = 64, kPatience = 64;

  const Kernel& kernel;
  const int lane = lane_index(), warp = kernel.warp;

  MOE_DEVICE const LowRank<Element>& factors(int gemm) const { return kernel.args.low_ranks[gemm == kRoutedDown]; }
  MOE_DEVICE int expert(int gemm, int group) const { return factors(gemm).expert(kernel.shared.slots.experts[group]); }
  MOE_DEVICE int jobs() const {
    return kernel.shared.schedule.orders[kRoutedDown].summed * factors(kRoutedDown).chunks();
  }

  // Leaves each warp's sums in `partials`. Returns false if the activations were awaited in vain.
  template <int kGemm>
  MOE_DEVICE bool shrink(int group, int chunk) const {
    const Gemm& gemm = kernel.args.gemms[kGemm];
    const int slot = kernel.template row_of<kGemm>(group, lane / 4), row = kGemm == kRoutedDown ? slot : lane / 4;
    float sums[1][4] = {};
    const bool done = factors(kGemm).template shrink<kWarps, kBytes>(
        sums, expert(kGemm, group), chunk, gemm.depth, [&](auto& vectors, int, auto& columns) MOE_INLINE {
          return load_input<kGemm == kRoutedDown>(vectors, gemm, kernel.args.claimed,
                                                  [&](int v) { return InputPlace{row, columns[v], slot >= 0}; });
        });
    if (!__syncthreads_and(done)) return false;
    kernel.shared.partials[warp][lane] = {sums[0][0], sums[0][1], sums[0][2], sums[0][3]};
    __syncthreads();
    return true;
  }

  // In b, of this lane's row in the top or the bottom half of a strip.
  template <int kGemm>
  MOE_DEVICE int row_of(int strip, int half) const {
    const int columns = kernel.args.gemms[kGemm].columns;
    if (kGemm == kRoutedGateUp && Kernel::kGated) return factors(kGemm).gated_row(half, 8 * strip + lane / 4, columns);
    return min(16 * strip + 8 * half + lane / 4, columns - 1);
  }

  // Warp i adds to the sums of the task's strip i. It leaves `partials` in use.
  MOE_DEVICE void add_gate_up(const Task& task, float4& sums) const {
    const auto& low_rank = factors(kRoutedGateUp);
    const auto& order = kernel.shared.schedule.orders[kRoutedGateUp];
    const int last = min(task.strip + kWarps, order.end) - 1, number = min(task.strip + warp, last);
    const int own = order.minors.quotient(number), strip = order.minors.remainder(number);
#pragma unroll 1
    for (int group = order.minors.quotient(task.strip); group <= order.minors.quotient(last); ++group) {
#pragma unroll 1
      for (int chunk = 0; chunk < low_rank.chunks(); ++chunk) {
        u32 bits[8], b[4];
        low_rank.fetch_b(bits, expert(kRoutedGateUp, own), chunk, row_of<kRoutedGateUp>(strip, 0),
                         row_of<kRoutedGateUp>(strip, 1));
        shrink<kRoutedGateUp>(group, chunk);
        if (group != own) continue;
        const uint2 thin = low_rank.template thin_values<kWarps>(kernel.shared.partials, chunk);
        float products[4] = {};
        low_rank.to_fragment(b, bits);
        mma_sync<Element>(products, b, thin.x, thin.y);
        sums = {sums.x + products[0], sums.y + products[1], sums.z + products[2], sums.w + products[3]};
      }
    }
  }

  MOE_DEVICE void do_jobs(int first, int step) const {
    const auto& low_rank = factors(kRoutedDown);
#pragma unroll 1
    for (int job = first; job < jobs(); job += step) {
      const int chunk = job % low_rank.chunks();
      if (!shrink<kRoutedDown>(job / low_rank.chunks(), chunk)) return;
      if (warp > 0) continue;
      const uint2 thin = low_rank.template thin_values<kWarps>(kernel.shared.partials, chunk);
      publish(&low_rank.thin[32 * job + lane].x, thin.x), publish(&low_rank.thin[32 * job + lane].y, thin.y);
    }
  }

  // Between gate/up and down. The first jobs go to the blocks that are dealt their strips last, and may have none.
  MOE_DEVICE void begin_down() const {
    const auto& low_rank = factors(kRoutedDown);
    const auto& order = kernel.shared.schedule.orders[kRoutedDown];
#pragma unroll 1
    for (int i = threadIdx.x; i < order.summed * low_rank.rank; i += C::kThreads) {
      const int own = expert(kRoutedDown, i / low_rank.rank);
#pragma unroll 1
      for (int strip = order.first; strip < order.end; ++strip) {
        prefetch_to_l2(low_rank.address(low_rank.b, own, i % low_rank.rank, 16 * strip));
      }
    }
    do_jobs(gridDim.x - 1 - turn_of(blockIdx.x), gridDim.x);
  }

  // Adds every `step`-th job's share of a strip to `sums`. Returns false if thin values were awaited in vain.
  MOE_DEVICE bool expand_down(int strip, int first, int step, float (&sums)[4]) const {
    const auto& low_rank = factors(kRoutedDown);
#pragma unroll 1
    for (int job = first; job < jobs(); job += step) {
      const int group = job / low_rank.chunks();
      u32 bits[8], b[4], low, high;
      low_rank.fetch_b(bits, expert(kRoutedDown, group), job % low_rank.chunks(), row_of<kRoutedDown>(strip, 0),
                       row_of<kRoutedDown>(strip, 1));
      for (int tries = 0;; ++tries) {
        asm volatile("ld.relaxed.gpu.global.v2.b32 {%0, %1}, [%2];"
                     : "=r"(low), "=r"(high)
                     : "l"(low_rank.thin + 32 * job + lane)
                     : "memory");
        if (__all_sync(kAllLanes, low && high)) break;
        if (tries == kPatience) return false;
      }
      float products[4] = {};
      low_rank.to_fragment(b, bits);
      mma_sync<Element>(products, b, ~low, ~high);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int slot = kernel.template row_of<kRoutedDown>(group, lane % 4 * 2 + i % 2);
        if (slot >= 0) sums[i] = fmaf(kernel.shared.slots.weights[slot], products[i], sums[i]);
      }
    }
    return true;
  }

  // Warp i adds to the sums of strip `first` + i. All activations have been published.
  MOE_DEVICE void add_down(int first, float4& total) const {
    if (factors(kRoutedDown).rank == 0) return;
    const int strips = min(kWarps, kernel.shared.schedule.orders[kRoutedDown].end - first), each = kWarps / strips;
    for (;; do_jobs(0, 1)) {
      float sums[4] = {};
      const bool done = warp >= each * strips || expand_down(first + warp % strips, warp / strips, each, sums);
      if (!__syncthreads_and(done)) continue;
      kernel.shared.partials[warp][lane] = {sums[0], sums[1], sums[2], sums[3]};
      break;
    }
    __syncthreads();
#pragma unroll 4
    for (int i = 0; i < (warp < strips ? each : 0); ++i) {
      const float4 part = kernel.shared.partials[warp + i * strips][lane];
      total = {total.x + part.x, total.y + part.y, total.z + part.z, total.w + part.w};
    }
  }
};

}  // namespace moe
