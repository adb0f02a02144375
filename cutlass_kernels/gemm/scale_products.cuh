// The scales of a wide FP8 tile, which the scheduler warp prepares while it waits for the next claim.
//
// Whatever a consumer does besides adding up keeps the tensor cores waiting. So each token's scale is stored already
// multiplied by the weights', of which a step has two: the gate's and the up's, or one for each 128 columns. A lane
// takes four tokens and four steps at a time, and reads them four steps early. In the weight or token warps, those
// reads would hold up the loads.
#pragma once

#include "gemm/producer.cuh"

namespace moe {

template <class C>
struct ScaleProducts {
  using P = Pipeline<C>;
  using Format = typename C::Format;

  Cursor<C::kStages> cursor{1};
  int owed = 0;  // steps whose scales are stored, but whose stages have not been told

  MOE_DEVICE void announce(P& pipe) {
#pragma unroll 1
    for (; owed > 0; --owed, cursor.advance()) {
      wait(pipe.empty[cursor.index], cursor.phase);
      arrive(pipe.full[cursor.index]);
    }
  }

  // Leaves up to three steps owed, so that the next tile is claimed in time. A token has room for `parts` inputs.
  MOE_DEVICE void run(P& pipe, const Gemm& gemm, const Work& work, const int* sources, int parts) {
    static_assert(C::kTokens == 128 && C::kConsumers == 2 && P::kStepDepth == Format::kBlock && C::kStages >= 3);
    constexpr bool kGated = C::Ops::kAnyGated;
    const int first_token = lane_index() / 4 * 16 + lane_index() % 4 * 2;  // see `scale_place`
    u32 places[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      // In a turned tile, a consumer's lane needs two tokens that are 8 apart.
      places[i] = source_of(work, sources, first_token + (C::kTurned ? i % 2 * 8 + i / 2 : i / 2 * 8 + i % 2));
    }

    float4 tokens[4] = {};
    float weights[2][4];
    const auto fetch = [&](int step) MOE_INLINE {
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const auto [expert, index] = Step::of<C::kCohorts>(work, step + j, ceil_div(gemm.depth, Format::kBlock));
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          const BlockPlace place{expert, 1 + kGated, kGated * i, work.column + !kGated * i * Format::kBlock};
          const float* scale = Format::block_scales(gemm, place, C::kCohorts ? index : step) + !C::kCohorts * j;
          weights[i][j] = gemm.scales && place.row < gemm.columns && step + j < work.steps ? __ldca(scale) : 1.0f;
        }
      }
      const char* scales = static_cast<const char*>(gemm.input) + parts * Format::scales_offset(gemm.depth) + 4 * step;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const auto* four = reinterpret_cast<const float4*>(indexed(scales, places[i], gemm.in_stride));
        if (first_token < work.rows) tokens[i] = __ldcg(four);
      }
    };

    fetch(0);
#pragma unroll 1
    for (int step = 0; step < work.steps; step += 4) {
      announce(pipe);
      wait(pipe.empty[cursor.index], cursor.phase);  // which frees the places of four steps
      auto at = cursor;
#pragma unroll
      for (int j = 0; j < 4; ++j, at.advance()) {
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          const auto product = [&](int token) { return (&tokens[token].x)[j] * weights[i][j]; };
          auto* to = reinterpret_cast<float4*>(pipe.scale_products(at.index, at.phase ^ 1, i));
          to[lane_index()] = {product(0), product(1), product(2), product(3)};
        }
      }
      arrive(pipe.full[cursor.index]);
      cursor.advance();
      owed = min(3, work.steps - step - 1);
      if (step + 4 < work.steps) fetch(step + 4);
    }
  }
};

}  // namespace moe
