// The order of a block's work in the strip kernel, and each warp's part of it.
//
// A strip is 16 weight rows: 16 output columns, or the gate and up rows of 8. A step is 128 bytes of each. A task is up
// to a strip for each warp, over as many steps as there is room to stage the inputs of. Its steps are listed by strip,
// and in the routed down GEMM then by group. Each warp takes an equal run of the list, in pieces of one expert's strip.
#pragma once

#include "common/lanes.cuh"

namespace moe {

enum : int { kSharedGateUp, kRoutedGateUp, kSharedDown, kRoutedDown, kNoGemm };

// How the planner cuts a GEMM.
struct Cut {
  int strips;  // of one expert
  int steps;   // a multiple of task_steps, so the last may lie past the weights
  int task_steps;
  int staged_stride;  // of the input's rows in shared memory
};

struct Task {
  int gemm, strip, step;  // a gate/up strip's number counts those of the groups before it

  MOE_DEVICE bool is_down() const { return gemm >= kSharedDown; }
};

// What is left of a warp's run. A piece's place is (group, strip) in a gate/up GEMM, and (strip, group) in a down one.
struct Run {
  int steps;
  int major, minor;
  int step;  // within the task
};

// The order in which gridDim.x shares are dealt strips. Neighbouring SMs have one path to L2, so the even ones come
// first.
MOE_DEVICE u32 turn_of(u32 share) { return share % 2 * ((gridDim.x + 1) / 2) + share / 2; }

template <int kWarps, bool kShared>
struct Schedule {
  struct alignas(16) Order {
    int first, end;  // the block's strips
    int steps;
    int summed;  // the groups that add to one strip
    Divisor task_steps, minors;
  };
  Order orders[kNoGemm];
  Divisor blocks;

  // Before anything is routed, in four threads.
  MOE_DEVICE void begin(int gemm, const Cut& cut) {
    const Divisor grid = Divisor::of(gridDim.x);
    orders[gemm] = {0, 0, cut.steps, 1, Divisor::of(cut.task_steps), Divisor::of(gemm < kSharedDown ? cut.strips : 1)};
    if (gemm >= kSharedDown) deal(gemm, cut.strips, blockIdx.x, grid);
    if (gemm == 0) blocks = grid;
  }

  // The strips that fall to one of gridDim.x shares. All get the same number or none, so that they end together.
  // The shared expert fills from the other end.
  MOE_DEVICE void deal(int gemm, int strips, u32 share, Divisor grid) {
    const u32 each = grid.quotient(strips + gridDim.x - 1), rank = turn_of(share);
    const int first = share < gridDim.x ? (gemm == kSharedGateUp ? gridDim.x - 1 - rank : rank) * each : strips;
    orders[gemm].first = first, orders[gemm].end = min(first + int(each), strips);
  }

  // In one whole warp.
  MOE_DEVICE void take_share(int share, int groups) {
    const int gemm = lane_index() % 2;
    const Divisor summed = Divisor::of(groups);
    if (lane_index() < 2) deal(gemm, orders[gemm].minors.value * (gemm == kRoutedGateUp ? groups : 1), share, blocks);
    __syncwarp();
    if (lane_index() == 0) orders[kRoutedDown].summed = groups, orders[kRoutedDown].minors = summed;
  }

  // The task after `task`, which may be {-1}. Both down GEMMs add to the same strips, so they alternate.
  MOE_DEVICE Task after(Task task) const {
    if (task.gemm >= 0) {
      const Order& order = orders[task.gemm];
      if ((task.step += order.task_steps.value) < order.steps) return task;
      if (kShared && task.gemm == kSharedDown) return {kRoutedDown, task.strip, 0};
      if ((task.strip += kWarps) < order.end)
        return {kShared && task.is_down() ? kSharedDown : task.gemm, task.strip, 0};
    }
#pragma unroll 1
    for (int gemm = task.gemm + (kShared ? 1 : 2); gemm < kNoGemm; gemm += kShared ? 1 : 2) {
      if (orders[gemm].first < orders[gemm].end) return {gemm, orders[gemm].first, 0};
    }
    return {kNoGemm, 0, 0};
  }

  struct Sizes {
    int strips, strip_steps, run_steps;
  };

  MOE_DEVICE Sizes sizes(const Task& task) const {
    const Order& order = orders[task.gemm];
    const int strips = min(kWarps, order.end - task.strip), strip_steps = order.summed * order.task_steps.value;
    return {strips, strip_steps, int(u32(strips * strip_steps + kWarps - 1) / kWarps)};
  }

  MOE_DEVICE Run run(const Task& task, int warp) const {
    const Order& order = orders[task.gemm];
    const auto [strips, strip_steps, each] = sizes(task);
    const int first = warp * each, piece = task.strip * order.summed + order.task_steps.quotient(first);
    return {min(strips * strip_steps - first, each), int(order.minors.quotient(piece)),
            int(order.minors.remainder(piece)), int(order.task_steps.remainder(first))};
  }

  // Takes the rest of the current piece off `run`, and returns its steps.
  MOE_DEVICE int take_piece(int gemm, Run& run) const {
    const int steps = min(run.steps, int(orders[gemm].task_steps.value) - run.step);
    run.steps -= steps, run.step = 0;
    if (++run.minor == orders[gemm].minors.value) run.minor = 0, ++run.major;
    return steps;
  }
};

}  // namespace moe
