// The tile kernel's skeleton without WGMMA, after CUTLASS's multistage mainloop: all warps load and multiply.
//
// These cards cannot move registers between warps, so warps that only load would cost the others a third of theirs.
// Instead each warp copies its share of a later stage between its MMAs, and a step ends with one barrier for the block.
// The copies run on into the next tiles, which warp 0 claims in time. A tile's outputs pass through its last stage.
//
// The kernel is a TileWalk, and supplies `next`, `begin_consumer` and `args` as it does to roles.cuh.
#pragma once

#include <cute/arch/copy_sm80.hpp>

#include "gemm/epilogue.cuh"
#include "gemm/warp_mainloop.cuh"

namespace moe {

template <class C>
struct MultistageMemory : Stages<C> {
  static constexpr int kQueueSize = C::kStages + 2;  // enough for tiles of one step
  Work queue[kQueueSize];
  TileWalk walks[32];
};

// The ring of stages as warp_mainloop.cuh takes it. Past the last tile it copies zeros.
template <class C, class Op, class Args>
struct StageCopies {
  using S = Stages<C>;
  using Weights = BoxCopy<S::kBoxBytes, 64>;  // two warps a block
  static constexpr int kRowsAtOnce = C::kThreads / 8, kTokenPasses = ceil_div(C::kTokens, kRowsAtOnce);
  static constexpr int kCopies = Weights::kPasses + S::kTokenSlabs * kTokenPasses;
  static_assert(C::kThreads == 64 * S::kBlocks && S::kBoxes == 1 && C::kStages > 1);
  static_assert(C::kConsumers == 2 || !S::kCopiesScales);

  MultistageMemory<C>& shared;
  const Args& args;
  const int steps;

  int reading = C::kStages - 1, writing = 0;  // stages
  // What is being copied.
  Cursor<MultistageMemory<C>::kQueueSize> tile{0};
  int step, expert, column, rows;
  u32 places[kTokenPasses + C::Format::kFp8Tokens];  // in the input: of this thread's rows, and of its scale's
  Weights weights;
  // Within a step.
  Weights next_pass;
  u32 weights_to, tokens_to;

  static MOE_DEVICE int block(u32 thread) { return thread / 32 % S::kBlocks; }
  static MOE_DEVICE int in_block(u32 thread) { return thread / (32 * S::kBlocks) * 32 + thread % 32; }
  MOE_DEVICE BlockPlace place(u32 thread) const {
    return S::template block_place<Op>(expert, column, block(thread), step);
  }

  MOE_DEVICE void begin_tile() {
    const Work& work = shared.queue[tile.index];
    tile.advance();
    step = 0, expert = work.expert, column = work.gemm < 0 ? args.gemm.columns : work.column, rows = work.rows;
    const u32 thread = thread_index_here();
    weights = Weights::of(S::template weight_box<Op>(args.gemm, place(thread), 0), expert, in_block(thread));
#pragma unroll
    for (int i = 0; i < kTokenPasses + C::Format::kFp8Tokens; ++i) {
      places[i] = source_of(work, args.sources, i < kTokenPasses ? i * kRowsAtOnce + thread / 8 : thread);
    }
  }

  MOE_DEVICE void begin_step() {
    const u32 stage = shared_address(&shared.stages[writing]), thread = threadIdx.x;
    weights_to = opaque(stage + block(thread) * kBlockRows * S::kBoxBytes + Weights::offset(in_block(thread)));
    tokens_to = opaque(stage + sizeof(shared.stages[0].weights) + swizzled<kSlabRowBytes>(thread / 8, thread % 8 * 16));
    next_pass = weights;
    weights.template advance<Op::kTransposed>();
  }

  // The rows past a tile's end keep old data, and are never stored. A place outside the input reads as zeros.
  MOE_DEVICE void copy(int i) {
    if (i < Weights::kPasses) return next_pass.start(weights_to, i);
    const int pass = (i - Weights::kPasses) / S::kTokenSlabs, slab = (i - Weights::kPasses) % S::kTokenSlabs;
    const int start = step * S::kTokenSlabs * kSlabRowBytes + threadIdx.x % 8 * 16, row = pass * kRowsAtOnce;
    const char* from =
        indexed(static_cast<const char*>(args.gemm.input) + u32(start), places[pass], args.gemm.in_stride);
    const bool inside = C::Format::kPlanes > 0 || places[pass] < args.gemm.in_rows;
    copy_async_if(row < rows - int(threadIdx.x / 8), tokens_to + (slab * C::kTokens + row) * kSlabRowBytes,
                  from + slab * kSlabRowBytes, inside & start < S::token_row_bytes(args.gemm) - slab * kSlabRowBytes);
  }

  MOE_DEVICE void copy_scales() const {
    if constexpr (S::kCopiesScales) {
      if (const u32 thread = threadIdx.x; thread >= kWarpgroupThreads) {
        C::Format::load_scales(shared.scales[writing][block(thread)], args.gemm, place(thread));
        if constexpr (S::kNarrows) {
          if (step == 0) load_units(shared, writing, block(thread), args.gemm, args.inverses, place(thread));
        }
      }
    }
    if constexpr (C::Format::kFp8Tokens) {
      static_assert(S::kTokenSlabs == 1);
      const char* scales = static_cast<const char*>(args.gemm.input) + C::Format::scales_offset(args.gemm.depth) +
                           4 * step * S::kPromotes;
      if (threadIdx.x < rows) {
        copy_async<4>(shared_address(&shared.token_scales[writing][0][S::scale_place(threadIdx.x)]),
                      indexed(scales, places[kTokenPasses], args.gemm.in_stride), true);
      }
    }
  }

  MOE_DEVICE int acquire() const { return reading; }

  // The copies come in a few bursts, since each that follows an ldmatrix must wait for it. With two stages, they have
  // only this step to land in.
  MOE_DEVICE void meanwhile(int part, int parts) {
    constexpr int kBursts = C::kStages > 2 ? 2 : 1;
    const auto part_of = [&](int burst) { return (2 * burst + 1) * parts / (C::kStages > 2 ? 2 * kBursts + 2 : 8); };
    if (part == part_of(0)) begin_step();
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      if (part == part_of(i * kBursts / kCopies)) copy(i);
    }
    if (part != part_of(kBursts - 1)) return;
    copy_scales();
    cute::cp_async_fence();
    if (++step == steps) begin_tile();
  }

  MOE_DEVICE void release() {
    cute::cp_async_wait<C::kStages - 2>();
    __syncthreads();
    writing = reading;
    if (++reading == C::kStages) reading = 0;
  }

  MOE_DEVICE void fill() {
    begin_tile();
#pragma unroll 1
    for (; writing < C::kStages - 1; ++writing) meanwhile(0, 1);
    release();
  }
};

template <class C, class Op, class Kernel>
MOE_DEVICE void run_multistage(MultistageMemory<C>& shared, Kernel& kernel) {
  using Memory = MultistageMemory<C>;
  constexpr int kPairs = C::Format::kPlanes == 0 ? C::kConsumers : 1;
  using Multiply = WarpMainloop<C, Op::kTransposed, kPairs>;
  using Finish = Epilogue<C, Op, C::kTokens / kPairs>;
  static_assert(sizeof(typename Memory::Stage) >= C::kConsumers * sizeof(Staging));
  const auto& args = kernel.args;
  const Gemm& gemm = args.gemm;
  const int steps = ceil_div(gemm.depth, Memory::kStepDepth), warp = warp_index(), consumer = warp / 4;

  // The scheduler's state waits in shared memory, where it costs the other warps no registers.
  const auto claim = [&](int place) MOE_INLINE {
    if (warp > 0) return;
    auto &walk = static_cast<TileWalk&>(kernel), &stored = shared.walks[thread_index_here()];
    walk = stored;
    const Work work = walk.sweep < args.sweeps ? kernel.next() : Work{-1};
    stored = walk;
    if (lane_index() == 0) shared.queue[place] = work;
  };
  // A barrier must lie between a claim and the step that begins its tile, which is kStages ahead of the products.
  const int lead = C::kStages / steps + 1;
  if (warp == 0) shared.walks[threadIdx.x] = {};
#pragma unroll 1
  for (int place = 0; place < lead; ++place) claim(place);
  kernel.begin_consumer();
  __syncthreads();
  StageCopies<C, Op, typename Kernel::Args> ring{shared, args, steps};
  ring.fill();

  for (Cursor<Memory::kQueueSize> tile{0}; shared.queue[tile.index].gemm >= 0; tile.advance()) {
    const Work& queued = shared.queue[tile.index];
    claim((tile.index + lead) % Memory::kQueueSize);
    const float scale = Finish{}.early_scale(gemm, queued, queued.column + consumer * Op::kColumns);
    FetchedChunk<C::kTokens / kPairs> chunk;
    if constexpr (C::kAdapted) {
      using Share = Expand<typename C::Element, Op, C::kTokens / kPairs>;
      Share{args.low_rank, gemm, queued, queued.column + consumer * Op::kColumns}.begin(chunk);
    }
    const SumFactors<C> factors(shared, ring.reading, consumer);
    typename Multiply::Sums sums[kPairs];
    Multiply::run(shared, ring, gemm, uniform(queued.rows), steps, consumer, sums, factors);

    Work work = queued;
    if constexpr (Memory::kNarrows) factors.apply(shared, ring.writing, work, *sums);
    // Both consumers make as many passes. If one passed more barriers than the other, racecheck would report races.
    const int width = kPairs > 1 ? Multiply::width(work.rows) : 0;
    if constexpr (kPairs > 1) work.row += consumer * width, work.rows = min(work.rows - consumer * width, width);
    int buffer = 0;
#pragma unroll
    for (int pair = 0; pair < kPairs; ++pair) {
      Finish{width}.run(reinterpret_cast<Staging*>(&shared.stages[ring.writing]), consumer, buffer, gemm, work,
                        work.column + (kPairs > 1 ? pair : consumer) * Op::kColumns, sums[pair], scale,
                        args.tuning.activation, nullptr, &args.low_rank, chunk);
    }
    __syncthreads();
  }
  cute::cp_async_wait<0>();
}

}  // namespace moe
