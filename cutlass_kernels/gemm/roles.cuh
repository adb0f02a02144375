// The skeleton of the stream kernel and, with WGMMA, of the tile kernel: it gives each warp its role and runs it until
// the work is gone.
//
//   warp 0: scheduler    warp 1: weights    warps 2, 3: tokens    each further warpgroup: a consumer
//
// The kernel supplies the order of the work through these members:
//   Work next()                    in the scheduler warp
//   void load_tokens(cursor, work) in the token warps
//   args.sources, args.inverses    with kPremultiplied or kNarrows
//   args.cohorts                   with kCohorts
//   args.low_rank                  with kAdapted
//   void begin_consumer()          in the consumers, once
//   bool merge(work, sums)         in a consumer; false leaves the tile for another block to finish
//   void finished(work)            in a consumer, after it has stored the tile
#pragma once

#include "gemm/epilogue.cuh"
#include "gemm/producer.cuh"
#include "gemm/scale_products.cuh"
#if MOE_HOPPER
#include "gemm/mainloop.cuh"
#include "gemm/turned.cuh"
#else
#include "gemm/warp_mainloop.cuh"
#endif

namespace moe {

template <class C, class Op>
struct Turned;  // only with WGMMA

template <class C, class Kernel>
MOE_DEVICE void run_producers(Pipeline<C>& pipe, Kernel& kernel, const Gemm* gemms, const Tuning& tuning, int warp) {
  Cursor<C::kStages> cursor{1};
  if (warp == 0) {
    typename Pipeline<C>::QueueCursor queue{1};
    ScaleProducts<C> products;
    for (u32 phase = 0;; phase ^= 1) {
      const Work work = kernel.next();
      pipe.push(queue, work);
      if constexpr (Pipeline<C>::kPremultiplied) products.announce(pipe);
      if (work.gemm < 0) break;
      if constexpr (Pipeline<C>::kPremultiplied) {
        products.run(pipe, *gemms, work, kernel.args.sources, C::kCohorts ? kernel.args.cohorts.experts : 1);
      }
      wait(pipe.claim, phase);
    }
  } else if (warp == 1) {
    pipe.for_each_work([&](const Work& work) MOE_INLINE {
      const Gemm& gemm = gemms[Kernel::kGemms > 1 ? work.gemm : 0];
      C::Ops::visit(gemm.op, [&](auto op) MOE_INLINE {
        load_weights<C, decltype(op)>(pipe, cursor, gemm, work, tuning.weight_policy, {kernel.args, work});
      });
    });
  } else if (warp < 2 + Pipeline<C>::kTokenWarps) {
    pipe.for_each_work([&](const Work& work) MOE_INLINE { kernel.load_tokens(cursor, work); });
  }
  asm volatile("cp.async.wait_all;" ::: "memory");
}

template <class C, class Kernel>
MOE_DEVICE void run_tile(Pipeline<C>& pipe, Kernel& kernel, Cursor<C::kStages>& cursor, int& buffer, const Gemm& gemm,
                         const Work& work, int consumer, ActivationArgs activation, const int* order) {
  bool transposed;
  float scale;
  const LowRank<typename C::Element>* low_rank = nullptr;
  FetchedChunk<C::kTokens> chunk;
  if constexpr (C::kAdapted) low_rank = &kernel.args.low_rank;
  C::Ops::visit(gemm.op, [&](auto op) MOE_INLINE {
    using Op = decltype(op);
    transposed = Op::kTransposed;
    const int column = work.column + consumer * Op::kColumns;
    scale = Epilogue<C, Op>{}.early_scale(gemm, work, column);
    if constexpr (C::kAdapted) Expand<typename C::Element, Op, C::kTokens>{*low_rank, gemm, work, column}.begin(chunk);
  });
  Accumulators<C::kTokens> sums;
  if constexpr (Pipeline<C>::kNarrows) pipe.wait_for_stage(cursor);
  const SumFactors<C> factors(pipe, cursor.index, consumer);
  if (C::Ops::kAllTransposed || (C::Ops::kAnyTransposed && transposed)) {
    Mainloop<C, C::Ops::kAnyTransposed>::run(pipe, cursor, gemm, work, consumer, sums, factors);
  } else {
    Mainloop<C, C::Ops::kAllTransposed>::run(pipe, cursor, gemm, work, consumer, sums, factors);
  }
  if constexpr (Pipeline<C>::kNarrows)
    factors.apply(pipe, cursor.previous(), work, sums), pipe.release(cursor.previous());
  if (!kernel.merge(work, sums)) return;
  C::Ops::visit(gemm.op, [&](auto op) MOE_INLINE {
    using Op = decltype(op);
    const int column = work.column + consumer * Op::kColumns;
    Epilogue<C, Op>{}.run(pipe.staging, consumer, buffer, gemm, work, column, sums, scale, activation, order, low_rank,
                          chunk);
  });
  kernel.finished(work);
}

template <class C, class Kernel>
MOE_DEVICE void run_consumer(Pipeline<C>& pipe, Kernel& kernel, const Gemm* gemms, const Tuning& tuning, int consumer) {
  Cursor<C::kStages> cursor{0};
  int buffer = 0;
  kernel.begin_consumer();
  pipe.template for_each_work<!kHopper>([&](const Work& work) MOE_INLINE {
    const Gemm& gemm = gemms[Kernel::kGemms > 1 ? work.gemm : 0];
    const int* order = nullptr;
    if constexpr (C::kCohorts) {
      order = kernel.args.cohorts.order;
      if (32 * lane_index() < work.rows) prefetch_to_l1(order + work.row + 32 * lane_index());
    }
    if constexpr (C::kTurned) {
      C::Ops::visit(0, [&](auto op) MOE_INLINE {
        Turned<C, decltype(op)>::run(pipe, cursor, gemm, work, consumer, tuning.activation, order);
      });
    } else {
      run_tile(pipe, kernel, cursor, buffer, gemm, work, consumer, tuning.activation, order);
    }
  });
}

template <class C, class Kernel>
MOE_DEVICE void run_roles(Pipeline<C>& pipe, Kernel& kernel, const Gemm* gemms, const Tuning& tuning) {
  const int warp = warp_index();
  if (warp < 4) {
    divide_registers<C>(true);
    run_producers(pipe, kernel, gemms, tuning, warp);
  } else {
    divide_registers<C>(false);
    run_consumer(pipe, kernel, gemms, tuning, warp / 4 - 1);
  }
}

// The number of output columns in one of the kernel's tiles.
template <class C>
MOE_DEVICE int tile_columns(const Gemm& gemm) {
  int columns;
  C::Ops::visit(gemm.op, [&](auto op) MOE_INLINE { columns = decltype(op)::kColumns * C::kConsumers; });
  return columns;
}

}  // namespace moe
