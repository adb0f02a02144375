// The activations of config.py, on fp32 accumulators. A NaN passes through each of them.
#pragma once

#include "common/numeric.cuh"

namespace moe {

enum class Activation { none, relu2, swiglu, geglu, clamp_swiglu, swiglu_clamp, gpt_oss };

struct ActivationArgs {
  float limit, slope;
};

__host__ __device__ constexpr bool is_gated(Activation activation) { return activation >= Activation::swiglu; }

inline constexpr float kLog2E = 1.442695041f;

// x / (1 + 2^exponent), with a small relative error everywhere. tanh.approx would save an instruction, but 1 + tanh
// cancels for a negative gate, and a large up value then magnifies what is lost.
MOE_DEVICE float over_one_plus_exp2(float x, float exponent) {
  float power, inverse;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(1.0f + power));
  return x * inverse;
}

MOE_DEVICE float silu(float x) { return over_one_plus_exp2(x, -kLog2E * x); }
MOE_DEVICE float at_most(float x, float limit) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(limit));
  return x;
}
MOE_DEVICE float within(float x, float limit) { return -at_most(-at_most(x, limit), limit); }

template <Activation kActivation>
MOE_DEVICE float activate(float x) {
  return kActivation == Activation::relu2 ? (x < 0.0f ? 0.0f : x * x) : x;
}

template <Activation kActivation>
MOE_DEVICE float activate(float gate, float up, ActivationArgs args) {
  if constexpr (kActivation == Activation::swiglu) {
    return silu(gate) * up;
  } else if constexpr (kActivation == Activation::geglu) {
    return over_one_plus_exp2(gate, -kLog2E * 1.595769122f * gate * fmaf(0.044715f * gate, gate, 1.0f)) * up;
  } else if constexpr (kActivation == Activation::clamp_swiglu) {
    return silu(at_most(gate, args.limit)) * within(up, args.limit);
  } else if constexpr (kActivation == Activation::swiglu_clamp) {
    return at_most(silu(gate), args.limit) * within(up, args.limit);
  } else {
    static_assert(kActivation == Activation::gpt_oss);
    gate = at_most(gate, args.limit);
    return over_one_plus_exp2(gate, -kLog2E * args.slope * gate) * (within(up, args.limit) + 1.0f);
  }
}

}  // namespace moe
