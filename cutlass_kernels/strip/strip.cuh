// The strip kernel: top-k, both GEMMs and the combine of up to 8 tokens in one launch, the shared expert's included.
//
// Every block routes for itself. It takes a share of the gate/up strips, and then some strips of the output, over all
// the chosen experts, so that no sum crosses blocks. Each warp loads its own weights, some steps ahead of its products
// and from one task into the next, so HBM stays busy while the activations pass between the blocks.
// schedule.cuh says what strips, steps and tasks are, and adapter/strips.cuh what an adapter adds.
//
// Shares are claimed from a counter. A block that tires of waiting for activations claims another share, if one is
// left. So it waits only for work that a running block has claimed, however few blocks the GPU runs at a time.
//
// Sums are fp32, and are added in an order that the shapes, the ids and the grid's size fix. Activations and the result
// are rounded to Element.
#pragma once

#include "adapter/strips.cuh"
#include "common/grid.cuh"
#include "strip/loader.cuh"
#include "strip/routing.cuh"
#include "strip/staging.cuh"

namespace moe {

// C holds Element, Format, GateUp (the routed experts' Op), kShared, kAdapted, kGroup, kStages, kWeightPolicy,
// kFixedBytes and Router: a rule's constants, or void when the ids are given.
template <class C>
struct StripGemms {
  using Element = typename C::Element;
  using Format = typename C::Format;
  static constexpr int kWarps = C::kThreads / 32;
  static constexpr bool kGated = C::GateUp::kGated;
  using Routing = StripRouting<typename C::Router, kWarps>;
  template <int kGemm>
  using FormatOf = cute::conditional_t<kGemm % 2, Format, Dense>;

  struct Args {
    Gemm gemms[kNoGemm];  // with plain maps
    Cut cuts[kNoGemm];
    RoutingArgs routing;
    int* claimed;  // starts at zero, as do the activations
    ActivationArgs activation;
    LowRank<Element> low_ranks[2];  // with kAdapted: the routed gate/up's and down's, whose thin values start at zero
  };

  struct Shared {
    Ring<C> ring;
    float4 partials[2 * kWarps - 1][32];  // a run's sums for a strip, at warp + strip
    Slots slots;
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
  int staged_step = 0;       // where the staged part of x begins, or -1

  MOE_DEVICE StripAdapter<C, StripGemms> adapter() const { return {*this}; }

  // The row of a GEMM's activations that a token has in a group, or -1.
  template <int kGemm>
  MOE_DEVICE int row_of(int group, int token) const {
    return kGemm % 2 ? shared.slots.choices[group].slots[token] : token < args.routing.rule.tokens ? token : -1;
  }

  template <int kGemm>
  MOE_DEVICE bool stage_for(int step, int thread = threadIdx.x, int threads = C::kThreads) const {
    const short* ids = !Routing::kRoutes && kGemm == kRoutedDown ? shared.slots.ids : nullptr;
    return stage_input<Element, FormatOf<kGemm>, kGemm >= kSharedDown>(
        shared.staged, args.gemms[kGemm], shared.windows[kGemm], step * kStepDepth<FormatOf<kGemm>>, ids, args.claimed,
        thread, threads);
  }

  // Multiplies the next `steps` stages, which begin at the task's `step`. Scales and biases are applied.
  template <int kGemm>
  MOE_DEVICE void multiply_piece(float (&sums)[4], const Task& task, int group, int step, int steps) {
    using F = FormatOf<kGemm>;
    const Gemm& gemm = args.gemms[kGemm];
    const auto staged = [&](int token) {  // other tokens' columns get any row
      const int row =
          kGemm == kRoutedDown ? max(row_of<kGemm>(group, token), 0) : min(token, args.routing.rule.tokens - 1);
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
        shared.ring.template multiply<F>(products, stage, tokens + step * kStepBytes);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const float scale = gemm.scales ? shared.ring.block_scales[stage][warp][i / 2] : 1.0f;
          sums[i] = fmaf(products[i], scale * kE4m3Scale * scales[i % 2][step], sums[i]);
        }
      } else if (F::kBits == 4 && (task.step + step) * kStepDepth<F> + 128 >= gemm.depth) {
        // The rows end within half of this step, as all of a thin expert's do.
        shared.ring.template multiply<F, 128>(sums, stage, tokens + step * kStepBytes);
      } else {
        shared.ring.template multiply<F>(sums, stage, tokens + step * kStepBytes);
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
      sums[i] *= kSumFactor<F, Element>;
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
          own[i] = fmaf(shared.slots.weights[row + (kGemm == kSharedDown) * kStripSlots], sums[i], own[i]);
        }
      }
      *partial = {own[0], own[1], own[2], own[3]};
      if (kGemm != kRoutedDown || run.minor == 0) partial += 32, own[0] = own[1] = own[2] = own[3] = 0.0f;
    }
    const auto [strips, strip_steps, each] = shared.schedule.sizes(task);
    const int first = warp * strip_steps;
    const u32 runs =
        __ballot_sync(kAllLanes, warp < strips && lane * each < first + strip_steps && (lane + 1) * each > first);
    const float4* parts = &shared.partials[warp + __ffs(runs) - 1][lane];
    const int count = __popc(runs);
    __syncthreads();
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
    return !C::kShared ||
           (!Format::kFp8Tokens && args.cuts[kRoutedGateUp].task_steps == args.cuts[kRoutedGateUp].steps);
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
      const int row =
          task.strip + warp < order.end ? row_of<kGemm>(order.minors.quotient(number), lane_index() / 4) : -1;
      float4 sums = {};
      for (task.step = 0; task.step < args.cuts[kGemm].steps; task.step += args.cuts[kGemm].task_steps) {
        const Run run = shared.schedule.run(task, warp);
        if (staged_step != task.step) stage_x<kGemm>(staged_step = task.step), needs_sync = true;
        if (needs_sync) __syncthreads();
        needs_sync = true;
        multiply<kGemm>(task, run, sums);
      }
      if constexpr (C::kAdapted && kGemm == kRoutedGateUp) adapter().add_gate_up(task, sums);
      if (task.strip + warp >= order.end) continue;
      const Gemm& gemm = args.gemms[kGemm];
      if constexpr (kGated) {
        store_octet(gemm, row, 8 * strip, activate<kActivation>(sums.x, sums.z, args.activation),
                    activate<kActivation>(sums.y, sums.w, args.activation), publish);
      } else {
        store_octet(gemm, row, 16 * strip, activate<kActivation>(sums.x), activate<kActivation>(sums.y), publish);
        store_octet(gemm, row, 16 * strip + 8, activate<kActivation>(sums.z), activate<kActivation>(sums.w), publish);
      }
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
      while (!__syncthreads_and(stage_for<kGemm>(task.step))) {
        if (claim_another()) return false;
      }
      multiply<kGemm>(task, run, sums);
    }
    return true;
  }

  MOE_DEVICE bool down() {
    if constexpr (C::kAdapted) adapter().begin_down();
    const auto& order = shared.schedule.orders[kRoutedDown];
    for (int first = order.first; first < order.end; first += kWarps) {
      float4 sums = {};
      if constexpr (C::kShared) {
        if (!add_down<kSharedDown>(first, sums)) return false;
      }
      if (!add_down<kRoutedDown>(first, sums)) return false;
      if constexpr (C::kAdapted) adapter().add_down(first, sums);
      if (first + warp >= order.end) continue;
      const int token = row_of<kSharedDown>(0, lane_index() / 4);
      const auto store = [](u32* to, u32 pair) { *to = pair; };
      store_octet(args.gemms[kRoutedDown], token, 16 * (first + warp), sums.x, sums.y, store);
      store_octet(args.gemms[kRoutedDown], token, 16 * (first + warp) + 8, sums.z, sums.w, store);
    }
    return true;
  }

  // All that depends neither on the tokens nor on the weights' values.
  MOE_DEVICE void prepare() const {
    const int gemm = lane_index();
    if (gemm >= kNoGemm) return;
    const Cut& cut = args.cuts[gemm];
    if (warp == 1) shared.schedule.begin(gemm, cut);
    if (warp == 2) {
      const bool gated = kGated && gemm < kSharedDown, interleaved = C::GateUp::kInterleaved && gemm == kRoutedGateUp;
      shared.layouts[gemm] = StripLayout::of(args.gemms[gemm], gated, interleaved, C::kGroup);
    }
    if (warp == 3) {
      const int depth = gemm % 2 ? kStepDepth<Format> : kStepDepth<Dense>;
      shared.windows[gemm] = {Divisor::of(cut.task_steps * depth / 8), cut.staged_stride};
    }
  }

  // The last warps route. Meanwhile the first claims a share, the second gives HBM a head start, and the rest stage x.
  MOE_DEVICE void begin(const Routing& routing) {
    static_assert(kWarps > kStripTokens + 2);
    if (routing.has_token(warp)) {
      routing.choose();
    } else if (warp == 0) {
      const int share = lane_index() == 0 ? shared.share = atomicAdd(args.claimed, 1) : 0;
      if constexpr (C::kShared) routing.weigh_shared();
      if (routing.is_numbered()) shared.schedule.take_share(uniform(share), args.routing.top_k);
    } else if (warp == 1) {
      routing.scout();
    } else {
      stage_x<C::kShared ? kSharedGateUp : kRoutedGateUp>(0, threadIdx.x - 64, 32 * routing.first_warp - 64);
    }
    __syncthreads();
    if (routing.is_numbered()) return;
    if (warp == 0) shared.schedule.take_share(shared.share, routing.number());
    __syncthreads();
  }

  // Drops what has been loaded for the down GEMMs, and turns to the share that the block has just claimed.
  MOE_DEVICE void begin_again() {
    asm volatile("cp.async.wait_all;" ::: "memory");
    loader = {}, stage = piece = 0, staged_step = -1;
    if (warp == 0) shared.schedule.take_share(shared.share, shared.schedule.orders[kRoutedDown].summed);
    __syncthreads();
  }

  static MOE_DEVICE void run(const Args& args) {
    extern __shared__ __align__(1024) char memory[];
    static_assert(sizeof(Shared) - sizeof(Shared::staged) <= C::kFixedBytes);
    // ptxas would read a special register anew for each use of a constant address.
    Shared& shared = *static_cast<Shared*>(__cvta_shared_to_generic(uniform(shared_address(memory))));
    static_assert(4096 * sizeof(Choices) <= sizeof(shared.ring.weights));
    StripGemms kernel{args, shared};
    const Routing routing{args.routing, shared.slots, reinterpret_cast<Choices*>(shared.ring.weights)};
    let_next_kernel_start();
    routing.clear();
    kernel.prepare();
    __syncthreads();
    wait_for_previous_kernel();

    kernel.begin(routing);
    for (bool first = true;; first = false) {
#pragma unroll 1
      for (int stage = 0; stage < C::kStages; ++stage) kernel.loader.load_step(shared, args.gemms, stage, kernel.warp);
      if constexpr (C::kShared) kernel.template gate_up<kSharedGateUp>();
      kernel.template gate_up<kRoutedGateUp>();
      if (first && routing.has_token(kernel.warp)) routing.weigh();  // while the first warps publish
      if (kernel.down()) break;
      kernel.begin_again();
    }
  }
};

}  // namespace moe
