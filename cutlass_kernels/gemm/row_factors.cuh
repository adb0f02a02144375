// With fp8_tokens.cuh's formats, the factors of a tile's sums: one for each weight row and one for each token. The
// weight warp copies them with the tile's first and last stages, so that no consumer waits for memory.
#pragma once

#include "gemm/instructions.cuh"

namespace moe {

// The place in a GEMM's input of one of a tile's rows; those past its end repeat its last. `sources` names each row's
// place, and null means its own.
template <class Place>
MOE_DEVICE u32 source_of(const Work& work, const Place* sources, int token) {
  const int row = work.row + min(token, work.rows - 1);
  return work.rows == 0 ? 0 : sources ? sources[row] : row;
}

template <class C>
struct RowFactors {
  using P = Pipeline<C>;
  static constexpr int kPasses = ceil_div(C::kTokens, 32);

  const float* inverses;  // of the units, [experts, weight rows]
  u32 places[kPasses];

  template <class Args>
  MOE_DEVICE RowFactors(const Args& args, const Work& work) {
    if constexpr (P::kNarrows) {
      inverses = args.inverses;
#pragma unroll
      for (int i = 0; i < kPasses; ++i) places[i] = source_of(work, args.sources, 32 * i + lane_index());
    }
  }

  MOE_DEVICE void load_units(P& pipe, int stage, int block, const Gemm& gemm, const BlockPlace& place) const {
    const int row = place.row + 2 * lane_index();
    copy_async<8>(shared_address(&pipe.inverses[stage][block * kBlockRows + 2 * lane_index()]),
                  inverses + i64(place.expert * place.halves + place.half) * gemm.columns + row, row < gemm.columns);
  }

  MOE_DEVICE void load_token_scales(P& pipe, int stage, const Gemm& gemm) const {
    const char* scales = static_cast<const char*>(gemm.input) + ceil_div(gemm.depth, P::kStepDepth) * P::kStepDepth;
#pragma unroll
    for (int i = 0; i < kPasses; ++i) {
      const int token = 32 * i + lane_index();
      if (token >= C::kTokens) continue;
      copy_async<4>(shared_address(&pipe.token_scales[stage][0][P::scale_place(token)]),
                    indexed(scales, places[i], gemm.in_stride), true);
    }
  }
};

// A consumer's side of that.
template <class C>
struct SumFactors {
  using P = Pipeline<C>;

  float inverses[4];  // of the units of this lane's two rows in each block

  MOE_DEVICE SumFactors(P& pipe, const Cursor<C::kStages>& cursor, int consumer) {
    if constexpr (P::kNarrows) {
      pipe.wait_for_stage(cursor);
      const float* mine = pipe.inverses[cursor.index] + 2 * consumer * kBlockRows + threadIdx.x / 32 % 4 * 16;
#pragma unroll
      for (int i = 0; i < 4; ++i) inverses[i] = mine[i / 2 * kBlockRows + i % 2 * 8 + lane_index() / 4];
    }
  }

  // Releases the tile's last stage.
  MOE_DEVICE void apply(P& pipe, int stage, const Work& work, Accumulators<C::kTokens>& sums) const {
#pragma unroll
    for (int group = 0; group < C::kTokens / 16; ++group) {
      if (group % 4 == 0 && 16 * group >= work.rows) break;
      const float4 four = reinterpret_cast<const float4*>(pipe.token_scales[stage][0])[4 * group + lane_index() % 4];
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        float& sum = sums.at(i / 8, i / 4 % 2, 2 * group + i / 2 % 2, i % 2);
        sum = sum * (&four.x)[i % 4] * (inverse_power(inverses[i / 4]) * Products<C, 16>::kFp8Scale);
      }
    }
    pipe.release(stage);
  }
};

}  // namespace moe
