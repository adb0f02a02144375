// Fills the pipeline's stages with one tile's operands, swizzled. Whatever lies past a tensor's edge arrives as zeros.
// Weights and tokens have separate warps, so weights keep coming while tokens are not ready.
#pragma once

#include "gemm/row_factors.cuh"

namespace moe {

// One warp loads the weights and their scales. It asks the scheduler for the next tile kClaimLead steps before the
// last. If that is negative, it asks once it has room for that tile or, near the end, once this one is done. Any
// earlier, and this block would hold work that an idle one could start.
template <class C, class Op>
MOE_DEVICE void load_weights(Pipeline<C>& pipe, Cursor<C::kStages>& cursor, const Gemm& gemm, const Work& work,
                             u64 policy, const RowFactors<C>& factors) {
  using P = Pipeline<C>;
  using Format = typename C::Format;
  const int claim_step = max(0, work.steps - 1 - C::kClaimLead);
  for (int step = 0; step < work.steps; ++step, cursor.advance()) {
    const auto [expert, index] = Step::of<C::kCohorts>(work, step, ceil_div(gemm.depth, P::kStepDepth));
    const auto place_of = [&, expert = expert, index = index](int block) {
      return P::template block_place<Op>(expert, work.column, block, index);
    };
    pipe.wait_for_room(cursor, work);
    if (step == claim_step && lane_index() == 0) arrive(pipe.claim);
    load_weight_boxes(pipe, cursor.index, expert, policy,
                      [&](int block, int box) { return P::template weight_box<Op>(gemm, place_of(block), box); });
    __syncwarp();
    if constexpr (P::kCopiesScales) {
#pragma unroll(P::kNarrows || !kHopper ? P::kBlocks : 1)
      for (int block = 0; block < P::kBlocks; ++block) {
        const BlockPlace place = place_of(block);
        Format::load_scales(pipe.scales[cursor.index][block], gemm, place);
        if constexpr (P::kNarrows) {
          if (step == 0) load_units(pipe, cursor.index, block, gemm, factors.inverses, place);
        }
      }
    }
    if constexpr (P::kNarrows) {
      if (step == work.steps - 1) factors.load_token_scales(pipe, cursor.index, gemm);
    }
    if constexpr (P::kWeightsByCopy) arrive_after_copies(pipe.full[cursor.index]);
  }
  if constexpr (C::kClaimLead < 0) {
    Cursor<C::kStages> room = cursor;
    if (work.ends) room.advance(C::kStages - 1);
    wait(pipe.empty[room.index], room.phase);
    if (lane_index() == 0) arrive(pipe.claim);
  }
}

// Two warps gather the tokens with cp.async: eight lanes copy a row's slab, so a pass takes eight rows.
//
// A wide tile needs a copy from each warp every 50 cycles. So each has only its address to compute, and the loop exists
// for several widths. The rows past a tile's end repeat its last one, or keep old data; neither is ever stored.
template <class C>
struct Gather {
  using P = Pipeline<C>;
  static constexpr int kPasses = C::kTokens / 8, kScalePasses = P::kPromotes && P::kCopiesScales;
  static constexpr int kPassStep = kPasses < 4 ? kPasses : C::kTokens <= 64 ? 2 : 4;

  u32 from[kPasses + kScalePasses];  // where each row starts, in units of 16 bytes

  template <int kUsed>
  MOE_DEVICE void copy(P& pipe, Cursor<C::kStages>& cursor, const Gemm& gemm, const Work& work) const {
    if constexpr (kUsed < kPasses) {
      if (work.rows > 8 * kUsed) return copy<kUsed + kPassStep>(pipe, cursor, gemm, work);
    }
    const int thread = threadIdx.x % 64, byte = thread % 8 * 16, row_bytes = P::token_row_bytes(gemm);
    const char* in = static_cast<const char*>(gemm.input);
#pragma unroll 1
    for (int step = work.first_step; step < work.first_step + work.steps; ++step, cursor.advance()) {
      const int start = step * P::kTokenSlabs * kSlabRowBytes;
      const u32 to = shared_address(pipe.stages[cursor.index].tokens) + swizzled<kSlabRowBytes>(thread / 8, byte);
      wait(pipe.empty[cursor.index], cursor.phase);
#pragma unroll
      for (int i = 0; i < kUsed; ++i) {
        const char* source = indexed(in + start + byte, from[i], 16);
#pragma unroll
        for (int slab = 0; slab < P::kTokenSlabs; ++slab) {
          copy_async(to + (slab * C::kTokens + 8 * i) * kSlabRowBytes, source + slab * kSlabRowBytes,
                     start + byte + slab * kSlabRowBytes < row_bytes);
        }
      }
      if constexpr (kScalePasses > 0) {
#pragma unroll
        for (int slab = 0; slab < P::kTokenSlabs; ++slab) {
          const char* scale = in + C::Format::scales_offset(gemm.depth) + 4 * (step * P::kTokenSlabs + slab);
          if (thread >= work.rows) continue;
          copy_async<4>(shared_address(&pipe.token_scales[cursor.index][slab][P::scale_place(thread)]),
                        indexed(scale, from[kPasses], 16), start + slab * kSlabRowBytes < row_bytes);
        }
      }
      arrive_after_copies(pipe.full[cursor.index]);
    }
  }

  // The slow way, for a place outside `gemm.input`, which reads as zeros. Each warp chooses its way alone, so both ways
  // must give a warp the same rows.
  static MOE_DEVICE void copy_checked(P& pipe, Cursor<C::kStages>& cursor, const Gemm& gemm, const Work& work,
                                      const int* sources) {
    const int thread = threadIdx.x % 64, byte = thread % 8 * 16;
#pragma unroll 1
    for (int step = work.first_step; step < work.first_step + work.steps; ++step, cursor.advance()) {
      wait(pipe.empty[cursor.index], cursor.phase);
#pragma unroll 1
      for (int i = 0, row = thread / 8; row < work.rows; row = ++i / C::kSlabs * 8 + thread / 8) {
        const int slab = i % C::kSlabs, start = (step * C::kSlabs + slab) * kSlabRowBytes + byte;
        const u32 place = sources[work.row + row];
        const bool exists = place < gemm.in_rows && start < 2 * gemm.depth;
        copy_async(shared_address(pipe.stages[cursor.index].tokens[slab]) + swizzled<kSlabRowBytes>(row, byte),
                   static_cast<const char*>(gemm.input) + (exists ? u64(place) * gemm.in_stride + start : 0), exists);
      }
      arrive_after_copies(pipe.full[cursor.index]);
    }
  }

  // kChecked is for places that a user gave.
  template <bool kChecked, class Place>
  static MOE_DEVICE void run(P& pipe, Cursor<C::kStages>& cursor, const Gemm& gemm, const Work& work,
                             const Place* sources) {
    Gather gather;
    const int thread = threadIdx.x % 64;
#pragma unroll
    for (int i = 0; i < kPasses + kScalePasses; ++i) {
      gather.from[i] = source_of(work, sources, i < kPasses ? 8 * i + thread / 8 : thread);
    }
    bool outside = false;
#pragma unroll
    for (u32& from : gather.from) outside |= from >= gemm.in_rows, from *= gemm.in_stride / 16;
    if constexpr (kChecked) {
      if (__any_sync(kAllLanes, outside)) return copy_checked(pipe, cursor, gemm, work, sources);
    }
    gather.template copy<kPassStep>(pipe, cursor, gemm, work);
  }
};

}  // namespace moe
