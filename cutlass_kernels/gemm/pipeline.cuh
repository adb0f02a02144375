// The barriers through which the warps of roles.cuh hand each other work and data.
//
//   scheduler warp --queue of Work--> all others
//   weight warp, token warps, with kPremultiplied the scheduler warp too --ring of stages--> consumer warpgroups
//   weight warp --claim--> scheduler warp
//
// CUTLASS's pipeline classes take either TMA or cp.async producers. A stage here has both, so it is built from the
// same barriers directly.
#pragma once

#include "gemm/stages.cuh"

namespace moe {

// A position in a ring of barriers. A writer starts in phase 1, which a fresh barrier counts as complete.
template <int kSize>
struct Cursor {
  u32 phase;
  int index = 0;

  MOE_DEVICE int previous() const { return (index == 0 ? kSize : index) - 1; }

  MOE_DEVICE void advance() {
    if (++index == kSize) index = 0, phase ^= 1;
  }

  MOE_DEVICE void advance(int count) {
    index += count;
    phase ^= index / kSize & 1;
    index %= kSize;
  }
};

// C also holds kCluster (blocks that share a tile's weights), kGather, kTurned (see turned.cuh), kCohorts (see
// spread.cuh), kAdapted (see adapter/expand.cuh), kClaimLead and kPaced (whether Work limits the loads in flight).
template <class C>
struct Pipeline : Stages<C> {
  static constexpr bool kWeightsByCopy = !kHopper || Stages<C>::kCopiesScales;
  static constexpr int kTokenWarps = C::kGather ? 2 : 1;
  static constexpr int kQueueSize = 4;
  using QueueCursor = Cursor<kQueueSize>;

  alignas(128) Staging staging[C::kConsumers];
  Work queue[kQueueSize];
  Barrier::ValueType full[C::kStages], empty[C::kStages];
  Barrier::ValueType landed[C::kStages];  // with kPaced, `full` leaves the weights to these
  Barrier::ValueType queue_full[kQueueSize], queue_empty[kQueueSize];
  Barrier::ValueType claim;

  // With kPremultiplied, one of a step's two sets of scales. Their ring is twice as long as that of the stages.
  MOE_DEVICE float* scale_products(int stage, u32 lap, int set) { return this->token_scales[stage][2 * lap + set]; }

  // One thread calls this; the block, or the cluster, must then synchronise.
  MOE_DEVICE void init() {
    for (int i = 0; i < C::kStages; ++i) {
      Barrier::init(&full[i], (kHopper && !C::kPaced) + 32 * (kWeightsByCopy + Stages<C>::kPremultiplied) +
                                  (C::kGather ? 32 * kTokenWarps : 1));
      if constexpr (C::kPaced) Barrier::init(&landed[i], 1);
      Barrier::init(&empty[i], 4 * C::kConsumers * (32 + (C::kCluster > 1 ? C::kCluster : 0)));
    }
    for (int i = 0; i < kQueueSize; ++i) {
      Barrier::init(&queue_full[i], 1);
      Barrier::init(&queue_empty[i], 32 * (1 + kTokenWarps + 4 * C::kConsumers));
    }
    Barrier::init(&claim, 1);
    if constexpr (kHopper) cutlass::arch::fence_barrier_init();
  }

  MOE_DEVICE void push(QueueCursor& cursor, const Work& work) {
    wait(queue_empty[cursor.index], cursor.phase);
    if (lane_index() == 0) {
      queue[cursor.index] = work;
      arrive(queue_full[cursor.index]);
    }
    __syncwarp();
    cursor.advance();
  }

  // Calls `body(work)` in a whole warp for each of the block's tiles. With kInPlace it reads the queue's entry, which
  // saves registers.
  template <bool kInPlace = false, class Body>
  MOE_DEVICE void for_each_work(Body body) {
    for (QueueCursor cursor{0};; cursor.advance()) {
      wait(queue_full[cursor.index], cursor.phase);
      Work work = queue[cursor.index];
      work.gemm = uniform(work.gemm), work.rows = uniform(work.rows), work.steps = uniform(work.steps);
      if (!kInPlace) arrive(queue_empty[cursor.index]);  // in every lane, as in `release`
      if (work.gemm < 0) return;
      body(kInPlace ? queue[cursor.index] : work);
      if (kInPlace) arrive(queue_empty[cursor.index]);
    }
  }

  // Waits until the weight warp may load a stage.
  MOE_DEVICE void wait_for_room(Cursor<C::kStages> cursor, const Work& work) {
    wait(empty[cursor.index], cursor.phase);
    if constexpr (C::kPaced) {
      cursor.advance(C::kStages - work.in_flight);
      wait(landed[cursor.index], cursor.phase);
    }
  }

  MOE_DEVICE void wait_for_stage(const Cursor<C::kStages>& cursor) {
    if constexpr (C::kPaced) wait(landed[cursor.index], cursor.phase);
    wait(full[cursor.index], cursor.phase);
  }

  // A consumer warp is done with a stage. Each block of the cluster writes weights into it, so each is told. Here every
  // lane arrives: racecheck does not let one lane's arrival stand for its warp's reads.
  MOE_DEVICE void release(int stage) {
    if constexpr (C::kCluster > 1) {
      __syncwarp();
      Barrier::arrive(&empty[stage], lane_index(), lane_index() < C::kCluster);
    }
    arrive(empty[stage]);
  }
};

template <int kConsumers>
MOE_DEVICE void sync_consumers() {
  asm volatile("bar.sync 3, %0;" ::"n"(kConsumers * kWarpgroupThreads) : "memory");
}

MOE_DEVICE void sync_consumer(int consumer) {
  asm volatile("bar.sync %0, %1;" ::"r"(1 + consumer), "n"(kWarpgroupThreads) : "memory");
}

}  // namespace moe
