// Ordering between launches, and between the blocks of one launch.
#pragma once

#include "common/numeric.cuh"

namespace moe {

// Every kernel is launched to overlap the one before it (programmatic dependent launch). So every block calls
// `wait_for_previous_kernel` before it touches global memory, which also orders it after all earlier kernels, but see
// `Early`. CUTLASS's wrappers of these two would bring all of CuTe into the small kernels.
MOE_DEVICE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

MOE_DEVICE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

MOE_DEVICE void follow_previous_kernel() {
  let_next_kernel_start();
  wait_for_previous_kernel();
}

// For a kernel that needs nothing from the few before it. If it is `early`, the first of those `leads`: it lets none
// start until all earlier ones have ended. So this one runs beside them, and only its last block waits, at its end.
struct Early {
  bool early;

  MOE_DEVICE explicit Early(bool early) : early(early) {
    let_next_kernel_start();
    early ? __threadfence() : wait_for_previous_kernel();  // the fence drops what L1 holds from before
  }

  MOE_DEVICE void end() const {
    if (early && blockIdx.x == gridDim.x - 1) wait_for_previous_kernel();
  }
};

// The GEMMs claim work from counters, which an earlier kernel of the same call clears in passing.
struct Counters {
  int* data;
  int size;

  MOE_DEVICE void clear() const {
    for (i64 i = i64(blockIdx.x) * blockDim.x + threadIdx.x; i < size; i += i64(gridDim.x) * blockDim.x) data[i] = 0;
  }
};

// Publishes the writes that a barrier has ordered before this thread.
MOE_DEVICE void count_release(int* counter) {
  asm volatile("red.release.gpu.global.add.s32 [%0], 1;" ::"l"(counter) : "memory");
}

// As `count_release`, and sees what the earlier counters published. Returns how many they were.
MOE_DEVICE int count_acquire_release(int* counter) {
  int before;
  asm volatile("atom.acq_rel.gpu.global.add.s32 %0, [%1], 1;" : "=r"(before) : "l"(counter) : "memory");
  return before;
}

MOE_DEVICE void wait_for_count(const int* counter, int count) {
  int seen;
  do {
    asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(seen) : "l"(counter) : "memory");
  } while (seen < count);
}

}  // namespace moe
