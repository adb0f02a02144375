// The strip kernel: top-k, both GEMMs and the combine of up to 8 tokens in one launch, the shared expert's included.
//
// Every block routes for itself. It takes a share of the gate/up strips, and then some strips of the output, over all
// the chosen experts, so that no sum crosses blocks. Each warp loads its own weights, some steps ahead of its products
// and from one task into the next, so HBM stays busy while the activations pass between the blocks.
//
// Shares are claimed from a counter. A block that tires of waiting for activations claims another share, if one is
// left. So it waits only for work that a running block has claimed, however few blocks the GPU runs at a time.
//
// Sums are fp32, and are added in an order that the shapes, the ids and the grid's size fix. Activations and the result
// are rounded to Element.
#pragma once

#include "common/grid.cuh"
#include "strip/loader.cuh"
#include "strip/slots.cuh"
#include "strip/staging.cuh"

#define STAMP(i) if (C::kStamps && threadIdx.x == 0) { u64 t; asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(t) :: "memory"); args.stamps[blockIdx.x * 16 + (i)] = t; }

namespace moe {

struct NoRule {  // a warp reads a token's given ids
  static constexpr int kExperts = 1, kTopK = 1, kLanes = 32;
};

// C holds Element, Format, GateUp (the routed experts' Op), kShared, kGroup, kStages, kMaxSlots and Router: a rule's constants,
// or void when the ids are given.
template <class C>
struct StripGemms {
  using Element = typename C::Element;
  using Format = typename C::Format;
  static constexpr int kWarps = C::kThreads / 32;
  static constexpr bool kRoutes = !cute::is_same_v<typename C::Router, void>;
  static constexpr bool kGated = C::GateUp::kGated;
  using Choices = typename Slots<C::kMaxSlots>::Choices;
  template <int kGemm>
  using FormatOf = cute::conditional_t<kGemm % 2, Format, Dense>;

  struct Args {
    Gemm gemms[kNoGemm];  // with plain maps
    Cut cuts[kNoGemm];
    HeadStart head_start;
    RuleArgs rule;              // without a Router, only `tokens` is read
    const void *ids, *weights;  // without a Router
    const float* gate;          // the shared expert's logits, or null
    int* claimed;               // starts at zero, as do the activations
    u64* stamps;
    ActivationArgs activation;
    Dtype ids_dtype, weights_dtype;
    int experts, top_k, ahead;
  };

  struct Shared {
    Ring<C> ring;
    float4 partials[2 * kWarps - 1][32];  // a run's sums for a strip, at warp + strip
    Slots<C::kMaxSlots> slots;
    Schedule<kWarps, C::kShared> schedule;
    StripLayout layouts[kNoGemm];
    Window windows[kNoGemm];
    int share;
    alignas(16) char staged[16];  // and the rest of the block's memory
  };

  const Args& args;
  Shared& shared;
  const int warp = warp_index();

  Loader<C> loader;
  int stage = 0, piece = 0;  // the next in the ring
  bool needs_sync = false;   // whether another warp may still be reading `partials`
  int staged_step = 0;     // where the part of x that is staged begins, or -1

  // The row of a GEMM's activations that a token has in a group, or -1.
  template <int kGemm>
  MOE_DEVICE int row_of(int group, int token) const {
    return kGemm % 2 ? shared.slots.choices[group].slots[token] : token < args.rule.tokens ? token : -1;
  }

  template <int kGemm>
  MOE_DEVICE bool stage_for(int step, int thread = threadIdx.x, int threads = C::kThreads) const {
    const short* ids = !kRoutes && kGemm == kRoutedDown ? shared.slots.ids : nullptr;
    return stage_input<Element, FormatOf<kGemm>, kGemm >= kSharedDown>(
        shared.staged, args.gemms[kGemm], shared.windows[kGemm], step * kStepDepth<FormatOf<kGemm>>, ids, args.claimed, thread, threads);
  }

  // Multiplies the next `steps` stages, which begin at the task's `step`. Scales and biases are applied.
  template <int kGemm>
  MOE_DEVICE void multiply_piece(float (&sums)[4], const Task& task, int group, int step, int steps) {
    using F = FormatOf<kGemm>;
    const Gemm& gemm = args.gemms[kGemm];
    const auto staged = [&](int token) {  // other tokens' columns get any row
      const int row = kGemm == kRoutedDown ? max(row_of<kGemm>(group, token), 0) : min(token, args.rule.tokens - 1);
      return shared.staged + row * args.cuts[kGemm].staged_stride;
    };
    constexpr int kStepBytes = F::kFp8Tokens ? kStepDepth<F> : 2 * kStepDepth<F>;
    const int lane = lane_index(), scales_at = args.cuts[kGemm].task_steps * kStepBytes;
    const u32 tokens = shared_address(staged(lane % 8)) + lane / 8 * 16;
    const float* scales[2] = {reinterpret_cast<const float*>(staged(lane % 4 * 2) + scales_at),
                              reinterpret_cast<const float*>(staged(lane % 4 * 2 + 1) + scales_at)};
#pragma unroll 1
    for (const int end = step + steps; step < end; ++step) {
      asm volatile("cp.async.wait_group %0;" ::"n"(C::kStages - 1) : "memory");
      __syncwarp();
      if constexpr (F::kFp8Tokens) {
        float products[4] = {};
        shared.ring.template multiply<F>(products, stage, tokens + step * kStepBytes, false);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const float scale = gemm.scales ? shared.ring.block_scales[stage][warp][i / 2] : 1.0f;
          sums[i] = fmaf(products[i], scale * kE4m3Scale * scales[i % 2][step], sums[i]);
        }
      } else {
        const bool short_step = (2 * (task.step + step) + 1) * (kStepDepth<F> / 2) >= gemm.depth;
        shared.ring.template multiply<F>(sums, stage, tokens + step * kStepBytes, short_step);
      }
      __syncwarp();
      loader.load_step(shared, args.gemms, stage, warp);
      advance<C::kStages>(stage);
    }
    const auto& values = shared.ring.values[piece][warp];
    advance<Ring<C>::kPieces>(piece);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int row = i / 2 * 8 + lane / 4;
      if constexpr (F::kScalesSums) {
        if (F::kExpands || !gemm.scales) sums[i] *= F::factor(values.scales[row]);
      }
      const bool interleaved = kGemm == kRoutedGateUp && C::GateUp::kInterleaved;
      if (kGemm % 2 && gemm.bias) sums[i] += float(values.biases[interleaved ? row % 8 * 2 + row / 8 : row]);
    }
  }

  // Each warp multiplies its run, and warp i adds the task's strip i to its `total`.
  template <int kGemm>
  MOE_DEVICE void multiply(const Task& task, Run run, float4& total) {
    const int lane = lane_index();
    const int strip = task.is_down() ? run.major : run.major * args.cuts[kGemm].strips + run.minor;
    float4* partial = &shared.partials[warp + strip - task.strip][lane];
    float own[4] = {};
    while (run.steps > 0) {
      const int group = run.minor, step = run.step, steps = shared.schedule.take_piece(kGemm, run);
      float sums[4] = {};
      multiply_piece<kGemm>(sums, task, group, step, steps);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if constexpr (kGemm < kSharedDown) {
          own[i] = sums[i];
        } else if (const int row = row_of<kGemm>(group, lane % 4 * 2 + i % 2); row >= 0) {
          own[i] = fmaf(shared.slots.weights[row + (kGemm == kSharedDown) * C::kMaxSlots], sums[i], own[i]);
        }
      }
      *partial = {own[0], own[1], own[2], own[3]};
      if (kGemm != kRoutedDown || run.minor == 0) partial += 32, own[0] = own[1] = own[2] = own[3] = 0.0f;
    }
    STAMP(task.is_down() ? 10 : 6);
    const auto [strips, strip_steps, each] = shared.schedule.sizes(task);
    const int first = warp * strip_steps;
    const u32 runs = __ballot_sync(kAllLanes, warp < strips && lane * each < first + strip_steps && (lane + 1) * each > first);
    const float4* parts = &shared.partials[warp + __ffs(runs) - 1][lane];
    const int count = __popc(runs);
    __syncthreads();
    STAMP(task.is_down() ? 11 : 7);
#pragma unroll
    for (int i = 0; i < kWarps; ++i) {
      if (i % 4 == 0 && i >= count) break;
      if (i >= count) continue;
      const float4 part = parts[32 * i];
      total = {total.x + part.x, total.y + part.y, total.z + part.z, total.w + part.w};
    }
  }

  // Calls `store(address, pair)` for this lane's part of eight columns, given as this lane holds their sums.
  template <class Store>
  static MOE_DEVICE void store_octet(const Gemm& gemm, int row, int column, float even, float odd, Store store) {
    const u32 pair = transposed(pack<Element>(even, odd));
    const char* to = indexed(indexed(gemm.out, column + lane_index() % 4 * 2, 2), row, 2 * gemm.columns);
    if (row >= 0 && column < gemm.columns) store(reinterpret_cast<u32*>(const_cast<char*>(to)), pair);
  }

  // Both gate/up GEMMs read x. The planner lets them share it, unless one takes FP8 or it comes in parts.
  MOE_DEVICE bool shares_x() const {
    return !C::kShared || (!Format::kFp8Tokens && args.cuts[kRoutedGateUp].task_steps == args.cuts[kRoutedGateUp].steps);
  }

  template <int kGemm>
  MOE_DEVICE void stage_x(int step, int thread = threadIdx.x, int threads = C::kThreads) const {
    if (kGemm == kRoutedGateUp || shares_x()) {
      stage_for<kRoutedGateUp>(step, thread, threads);
    } else {
      stage_for<kGemm>(step, thread, threads);
    }
  }

  template <int kGemm>
  MOE_DEVICE void gate_up() {
    constexpr Activation kActivation = C::GateUp::kActivation;
    const auto& order = shared.schedule.orders[kGemm];
    if (kGemm == kRoutedGateUp && !shares_x()) staged_step = -1;
    for (Task task{kGemm, order.first}; task.strip < order.end; task.strip += kWarps) {
      const int number = min(task.strip + warp, order.end - 1), strip = order.minors.remainder(number);
      const int row = task.strip + warp < order.end ? row_of<kGemm>(order.minors.quotient(number), lane_index() / 4) : -1;
      float4 sums = {};
      for (task.step = 0; task.step < args.cuts[kGemm].steps; task.step += args.cuts[kGemm].task_steps) {
        const Run run = shared.schedule.run(task, warp);
        STAMP(4);
        if (staged_step != task.step) stage_x<kGemm>(staged_step = task.step), needs_sync = true;
        if (needs_sync) __syncthreads();
        needs_sync = true;
        STAMP(5);
        multiply<kGemm>(task, run, sums);
      }
      if (task.strip + warp >= order.end) continue;
      const Gemm& gemm = args.gemms[kGemm];
      if constexpr (kGated) {
        store_octet(gemm, row, 8 * strip, activate<kActivation>(sums.x, sums.z, args.activation),
                    activate<kActivation>(sums.y, sums.w, args.activation), publish);
      } else {
        store_octet(gemm, row, 16 * strip, activate<kActivation>(sums.x), activate<kActivation>(sums.y), publish);
        store_octet(gemm, row, 16 * strip + 8, activate<kActivation>(sums.z), activate<kActivation>(sums.w), publish);
      }
      STAMP(15);
    }
  }

  // The whole block has waited in vain. Returns whether it has claimed another share.
  MOE_DEVICE bool claim_another() {
    if (threadIdx.x == 0) shared.share = atomicAdd(args.claimed, 1);
    __syncthreads();
    return shared.share < gridDim.x;
  }

  // Returns false if the block has claimed another share instead.
  template <int kGemm>
  MOE_DEVICE bool add_down(int strip, float4& sums) {
    for (Task task{kGemm, strip, 0}; task.step < args.cuts[kGemm].steps; task.step += args.cuts[kGemm].task_steps) {
      const Run run = shared.schedule.run(task, warp);
      STAMP(8);
      if (args.ahead > 0) loader.look_ahead(shared, args.ahead);
      while (!__syncthreads_and(stage_for<kGemm>(task.step))) {
        if (claim_another()) return false;
      }
      STAMP(9);
      multiply<kGemm>(task, run, sums);
    }
    return true;
  }

  MOE_DEVICE bool down() {
    const auto& order = shared.schedule.orders[kRoutedDown];
    for (int first = order.first; first < order.end; first += kWarps) {
      float4 sums = {};
      if constexpr (C::kShared) {
        if (!add_down<kSharedDown>(first, sums)) return false;
      }
      if (!add_down<kRoutedDown>(first, sums)) return false;
      if (first + warp >= order.end) continue;
      const int token = row_of<kSharedDown>(0, lane_index() / 4);
      const auto store = [](u32* to, u32 pair) { *to = pair; };
      store_octet(args.gemms[kRoutedDown], token, 16 * (first + warp), sums.x, sums.y, store);
      store_octet(args.gemms[kRoutedDown], token, 16 * (first + warp) + 8, sums.z, sums.w, store);
    }
    STAMP(12);
    return true;
  }

  static MOE_DEVICE void run(const Args& args) {
    extern __shared__ __align__(1024) char memory[];
    static_assert(sizeof(Shared) <= C::kFixedBytes + 16);
    // ptxas would read a special register anew for each use of a constant address.
    Shared& shared = *static_cast<Shared*>(__cvta_shared_to_generic(uniform(shared_address(memory))));
    static_assert(4096 * sizeof(Choices) <= sizeof(shared.ring.weights));
    Choices* by_expert = reinterpret_cast<Choices*>(shared.ring.weights);
    StripGemms kernel{args, shared};
    const int tokens = args.rule.tokens, warp = kernel.warp;
    STAMP(0);
    let_next_kernel_start();
    shared.slots.clear(by_expert, args.experts);
    if (const int gemm = lane_index(); gemm < kNoGemm) {
      const Cut& cut = args.cuts[gemm];
      if (warp == 1) shared.schedule.begin(gemm, cut);
      if (warp == 2) {
        shared.layouts[gemm] = StripLayout::of(args.gemms[gemm], kGated && gemm < kSharedDown, C::GateUp::kInterleaved && gemm == kRoutedGateUp, C::kGroup);
      }
      if (warp == 3) {
        const int depth = gemm % 2 ? kStepDepth<Format> : kStepDepth<Dense>;
        shared.windows[gemm] = {Divisor::of(cut.task_steps * depth / 8), cut.staged_stride};
      }
    }
    // The first read of each line of the arguments is slow, so it happens here, with a store that nobody reads.
    if (threadIdx.x % 8 == 0 && threadIdx.x * 2 < sizeof(Args) / 4) {
      shared.partials[0][threadIdx.x / 8].x = reinterpret_cast<const float*>(&args)[threadIdx.x * 2];
    }
    __syncthreads();
    wait_for_previous_kernel();
    STAMP(1);

    // Some warps route. The last two give HBM its head start and claim a share, and the others stage the tokens.
    using Router = Rule<cute::conditional_t<kRoutes, typename C::Router, NoRule>>;
    const int routing_warps = ceil_div(tokens * Router::kLanes, 32), token = threadIdx.x / Router::kLanes;
    const bool is_scout = kRoutes && warp == kWarps - 2;
    static_assert(kWarps >= kStripTokens + 3);
    const bool is_alone = kRoutes && tokens == 1;  // then its slots are its groups
    float weights[Router::kPicks];
    if (warp < routing_warps || is_scout) {
      if constexpr (kRoutes) {
        int ids[Router::kPicks];
        Router::top_k(args.rule, min(token, tokens - 1), ids, weights, [&](int rank, int expert) {
          if (is_scout && lane_index() == 0) args.head_start.prefetch(rank, expert);
        });
#pragma unroll
        for (int i = 0; i < Router::kPicks; ++i) {
          if (is_scout || token >= tokens || !Router::is_rank(i)) continue;
          const int slot = token * args.top_k + Router::index(i);
          is_alone ? shared.slots.add_alone(slot, ids[i]) : shared.slots.add(by_expert, slot, token, ids[i]);
        }
      } else {
        shared.slots.add_given(by_expert, token, args.top_k, args.experts, args.ids, args.ids_dtype, args.weights, args.weights_dtype, args.head_start);
      }
      STAMP(13);
    } else if (warp == kWarps - 1) {
      const int token = lane_index();
      const float gate = C::kShared && args.gate && token < tokens ? args.gate[token] : 0.0f;
      const int share = uniform(token == 0 ? shared.share = atomicAdd(args.claimed, 1) : 0);
      if (is_alone) shared.schedule.take_share(share, args.top_k);
      if (C::kShared && token < tokens) shared.slots.weights[C::kMaxSlots + token] = args.gate ? sigmoid(gate) : 1.0f;
    } else {
      const int stagers = kWarps - 1 - kRoutes - routing_warps;
      kernel.template stage_x<C::kShared ? kSharedGateUp : kRoutedGateUp>(0, threadIdx.x - 32 * routing_warps, 32 * stagers);
    }
    __syncthreads();
    STAMP(14);
    if (!is_alone) {
      if (warp == 0) shared.schedule.take_share(shared.share, shared.slots.number(by_expert, tokens * args.top_k));
      __syncthreads();
    }
    STAMP(2);

    for (bool first = true;; first = false) {
#pragma unroll 1
      for (int stage = 0; stage < C::kStages; ++stage) kernel.loader.load_step(shared, args.gemms, stage, warp);
      STAMP(3);
      if constexpr (kRoutes) {
        if (first && warp < routing_warps) {
          Router::weigh(args.rule, weights, Router::is_rank);
#pragma unroll
          for (int i = 0; i < Router::kPicks; ++i) {
            if (token < tokens && Router::is_rank(i)) shared.slots.weights[token * args.top_k + Router::index(i)] = weights[i];
          }
        }
      }
      if constexpr (C::kShared) kernel.template gate_up<kSharedGateUp>();
      kernel.template gate_up<kRoutedGateUp>();
      if (kernel.down()) break;

      asm volatile("cp.async.wait_all;" ::: "memory");
      kernel.loader = {}, kernel.stage = kernel.piece = 0, kernel.staged_step = -1;
      if (warp == 0) shared.schedule.take_share(shared.share, shared.schedule.orders[kRoutedDown].summed);
      __syncthreads();
    }
  }
};

}  // namespace moe
