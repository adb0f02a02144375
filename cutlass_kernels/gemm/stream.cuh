// The stream kernel: top-k, dispatch and both GEMMs of up to 64 tokens in one launch, the shared expert's included. Its
// job is to keep HBM busy without a pause.
//
// Every block routes and dispatches for itself, and so numbers the same list of work:
//
//   shared gate/up | routed gate/up | shared down | routed down          each by group, column tile and part
//
// Blocks claim items from a counter. A down tile's weights are loaded at once; only its tokens wait, for the group's
// count of finished gate/up tiles. Those come earlier in the list, so a running block has claimed each of them, and the
// wait ends however few blocks the GPU runs at a time.
//
// Where tiles are few or long, their depth is cut into parts. Parts leave fp32 sums in scratch memory, and the last to
// arrive adds them in part order. Activations and expert outputs are rounded to Element, as in the tile kernel.
#pragma once

#include "common/grid.cuh"
#include "gemm/roles.cuh"
#include "routing/block_dispatch.cuh"
#include "routing/head_start.cuh"
#include "routing/rule.cuh"

namespace moe {

// C also holds kMaxSlots and Router: a rule's constants, or void when the ids are given.
template <class C>
struct StreamGemms {
  static constexpr int kGemms = 4;
  static constexpr int kFirstDown = 2;
  static constexpr bool kRoutes = !cute::is_same_v<typename C::Router, void>;
  static_assert(C::kCluster == 1 && C::kGather && C::kTokens <= 64);
  static constexpr int kConsumerThreads = C::kConsumers * kWarpgroupThreads;
  using Dispatch = BlockDispatch<C::kMaxSlots, C::kThreads>;
  using Sums = Accumulators<C::kTokens>;

  struct Args {
    Gemm gemms[kGemms];  // in the list's order; an absent one has no columns
    Tuning tuning;
    HeadStart head_start;
    RuleArgs rule;     // without a Router, only `tokens` is read
    const void* ids;   // without a Router
    float* weights;    // out, with a Router
    int* rows;         // out: each slot's row
    int* counters;     // zeros: claims, finished tiles [1 + kMaxSlots], arrived parts [2 * max_parts], `rows` written
    float4* partials;  // [2 * max_parts, octets of tokens, 2, consumer threads]
    Dtype ids_dtype;
    int experts, top_k;
    int max_parts;                    // in each of gate/up and down
    int in_flight;                    // in steps
    int stagger;                      // cycles between the SMs' first claims
    int shortest_part, longest_part;  // in steps; max_parts overrules the longest
  };

  struct Shared {
    Pipeline<C> pipe;
    Dispatch dispatch;
    int first_claim, arrived;
  };

  const Args& args;
  Shared& shared;
  bool first = true;

  // The scheduler's view of the list, one GEMM a lane.
  int items = 0, items_end = 0, column_tiles = 0, steps = 0, parts = 1, first_partial = 0;

  static MOE_DEVICE bool is_shared(int gemm) { return gemm % 2 == 0; }
  MOE_DEVICE int* finished_tiles(int group) const { return args.counters + 1 + group; }
  MOE_DEVICE int* arrived_parts(int partial) const { return args.counters + 2 + C::kMaxSlots + partial; }

  MOE_DEVICE void measure_gemms() {
    const Gemm& gemm = args.gemms[lane_index() % kGemms];
    column_tiles = ceil_div(gemm.columns, tile_columns<C>(gemm));
    steps = ceil_div(gemm.depth, Pipeline<C>::kStepDepth);
  }

  MOE_DEVICE void number_work() {
    const int index = lane_index() % kGemms;
    const int tiles = column_tiles * (is_shared(index) ? 1 : shared.dispatch.groups);
    // No part is shorter than `part_steps`, so that a projection has at most max_parts of them.
    const int all_steps = lanes_sum<2>(tiles * steps);
    const int part_steps = max(clamp(ceil_div(all_steps, gridDim.x), args.shortest_part, args.longest_part),
                               ceil_div(all_steps, args.max_parts));
    parts = max(steps / part_steps, 1);
    items = tiles * parts;
    items_end = warp_inclusive_sum(items);
    const int partials = parts > 1 ? items : 0;
    first_partial = warp_inclusive_sum(partials) - partials;
  }

  MOE_DEVICE Work next() {
    int item = 0;
    if (lane_index() == 0) item = first ? shared.first_claim : atomicAdd(args.counters, 1);
    first = false;
    item = uniform(item);
    const int gemm = __ffs(__ballot_sync(kAllLanes, lane_index() < kGemms && item < items_end)) - 1;
    if (gemm < 0) return {-1};
    const auto gemms = [&](int value) { return __shfl_sync(kAllLanes, value, gemm); };
    const int gate_up_items = __shfl_sync(kAllLanes, items_end, kFirstDown - 1);
    const int all_items = __shfl_sync(kAllLanes, items_end, kGemms - 1);

    Work work{gemm};
    // If all gate/up tiles run at once, a down tile has to wait for the slowest, and should not slow that down.
    work.in_flight = gemm >= kFirstDown && gate_up_items <= gridDim.x ? 1 : args.in_flight;
    work.ends = gemm >= kFirstDown && item + gridDim.x >= all_items;
    item -= gemms(items_end - items);
    work.parts = gemms(parts);
    work.part = item % work.parts;
    work.first_partial = gemms(first_partial) + item - work.part;
    const int tile = item / work.parts, across = gemms(column_tiles), depth = gemms(steps), group = tile / across;
    work.column = tile % across * tile_columns<C>(args.gemms[gemm]);
    work.first_step = depth * work.part / work.parts;
    work.steps = depth * (work.part + 1) / work.parts - work.first_step;
    work.rows = args.rule.tokens;
    if (!is_shared(gemm)) {
      work.group = 1 + group;
      work.expert = shared.dispatch.experts[group];
      work.row = shared.dispatch.first_rows[group];
      work.rows = shared.dispatch.first_rows[group + 1] - work.row;
    }
    return work;
  }

  MOE_DEVICE void load_tokens(Cursor<C::kStages>& cursor, const Work& work) {
    if (work.gemm >= kFirstDown) {
      const Gemm& gate_up = args.gemms[work.gemm - kFirstDown];
      wait_for_count(finished_tiles(work.group), ceil_div(gate_up.columns, tile_columns<C>(gate_up)));
    }
    Gather<C>::template run<false>(shared.pipe, cursor, args.gemms[work.gemm], work,
                                   work.gemm == 1 ? shared.dispatch.tokens : nullptr);
  }

  MOE_DEVICE void begin_consumer() const {
    if (blockIdx.x == 0 && threadIdx.x == kWarpgroupThreads) count_release(arrived_parts(2 * args.max_parts));
  }

  MOE_DEVICE bool merge(const Work& work, Sums& sums) const {
    if (work.parts == 1) return true;
    const int part_size = ceil_div(args.rule.tokens, 8) * 2 * kConsumerThreads;
    float4* partials = args.partials + i64(work.first_partial) * part_size + (threadIdx.x - kWarpgroupThreads);
#pragma unroll
    for (int i = 0; i < 2 * Sums::kOctets; ++i) {
      const float* four = &sums.at(i % 2, 0, i / 2, 0);
      if (i / 2 * 8 < work.rows) {
        partials[work.part * part_size + i * kConsumerThreads] = {four[0], four[1], four[2], four[3]};
      }
    }
    sync_consumers<C::kConsumers>();
    if (threadIdx.x == kWarpgroupThreads) shared.arrived = count_acquire_release(arrived_parts(work.first_partial));
    sync_consumers<C::kConsumers>();
    if (shared.arrived != work.parts - 1) return false;

#pragma unroll
    for (int octet = 0; octet < Sums::kOctets; ++octet) {
      if (octet * 8 >= work.rows) break;
      constexpr int kInFlight = 8;
      float totals[2][4] = {};
#pragma unroll 1
      for (int first = 0; first < work.parts; first += kInFlight) {
        float4 loaded[2 * kInFlight];
#pragma unroll
        for (int i = 0; i < 2 * kInFlight; ++i) {
          const float4* from = partials + (first + i / 2) * part_size + (2 * octet + i % 2) * kConsumerThreads;
          loaded[i] = first + i / 2 < work.parts ? __ldcg(from) : float4{};
        }
#pragma unroll
        for (int i = 0; i < 2 * kInFlight; ++i) {
          float* total = totals[i % 2];
          total[0] += loaded[i].x, total[1] += loaded[i].y, total[2] += loaded[i].z, total[3] += loaded[i].w;
        }
      }
#pragma unroll
      for (int i = 0; i < 8; ++i) sums.at(i / 4, i / 2 % 2, octet, i % 2) = totals[i / 4][i % 4];
    }
    return true;
  }

  MOE_DEVICE void finished(const Work& work) const {
    if (work.gemm >= kFirstDown) return;
    sync_consumers<C::kConsumers>();
    if (threadIdx.x == kWarpgroupThreads) count_release(finished_tiles(work.group));
  }

  static MOE_DEVICE void find_experts(const Args& args, typename Dispatch::Scratch& scratch) {
    if constexpr (kRoutes) {
      using Router = Rule<typename C::Router>;
      static_assert(C::kTokens * Router::kLanes <= C::kThreads);
      if (threadIdx.x / 32 * 32 >= args.rule.tokens * Router::kLanes) return;
      const int token = threadIdx.x / Router::kLanes;
      int ids[Router::kPicks];
      float weights[Router::kPicks];
      Router::top_k(args.rule, min(token, args.rule.tokens - 1), ids, weights, [&](int rank, int expert) {
        if (threadIdx.x == 0) args.head_start.prefetch(rank, expert);
      });
      if (blockIdx.x == 0) Router::weigh(args.rule, weights, Router::is_rank);
#pragma unroll
      for (int i = 0; i < Router::kPicks; ++i) {
        if (token >= args.rule.tokens || !Router::is_rank(i)) continue;
        const int slot = token * args.top_k + Router::index(i);
        Dispatch::add(scratch, slot, token, ids[i]);
        if (blockIdx.x == 0) args.weights[slot] = weights[i];
      }
    } else {
#pragma unroll 2
      for (int slot = threadIdx.x; slot < args.rule.tokens * args.top_k; slot += C::kThreads) {
        const int expert = load_index(args.ids, slot, args.ids_dtype, args.experts);
        if (expert >= 0) args.head_start.prefetch(slot, expert);
        Dispatch::add(scratch, slot, slot / args.top_k, expert);
      }
    }
  }

  // The SMs of a GPC share its bandwidth, and wake together. So if there are fewer gate/up tiles than SMs, a race
  // would give all of them to some of the GPCs. The even SMs claim first, then the odd ones, which spreads them.
  static MOE_DEVICE int claim_in_turn(const Args& args) {
    u32 sm;
    asm("mov.u32 %0, %%smid;" : "=r"(sm));
    const u32 start = clock(), delay = (sm % 2 * gridDim.x + sm) / 2 * args.stagger;
    while (u32(clock()) - start < delay) {
    }
    return atomicAdd(args.counters, 1);
  }

  static MOE_DEVICE void run(const Args& args) {
    extern __shared__ __align__(1024) char memory[];
    static_assert(sizeof(Shared) <= C::kSharedBytes);
    Shared& shared = *reinterpret_cast<Shared*>(memory);
    static_assert(sizeof(typename Dispatch::Scratch) <= sizeof(shared.pipe.stages));
    auto& scratch = *reinterpret_cast<typename Dispatch::Scratch*>(shared.pipe.stages);
    if (threadIdx.x == 64) shared.pipe.init();
    if (threadIdx.x / 32 == 1 && lane_index() < 2 * kGemms && args.gemms[lane_index() / 2].columns > 0) {
      prefetch_map(args.gemms[lane_index() / 2].weight[lane_index() % 2]);
    }
    Dispatch::clear(scratch, args.experts);
    StreamGemms kernel{args, shared};
    if (threadIdx.x < 32) kernel.measure_gemms();
    // The first read of each line of the arguments is slow, so it happens here, with a store that nobody reads.
    if (const int word = sizeof(args.gemms) / 4 + (threadIdx.x / 32 - 4) * 16;
        threadIdx.x >= 128 && lane_index() == 0 && word < sizeof(Args) / 4) {
      scratch.warp_sums[threadIdx.x / 32] = reinterpret_cast<const int*>(&args)[word];
    }
    __syncthreads();
    wait_for_previous_kernel();

    const int first_claim = threadIdx.x == C::kThreads - 1 ? claim_in_turn(args) : 0;
    __syncwarp();
    find_experts(args, scratch);
    __syncthreads();
    shared.dispatch.run(scratch, args.experts, args.rule.tokens * args.top_k, args.top_k,
                        blockIdx.x == 0 ? args.rows : nullptr);
    if (threadIdx.x < 32) kernel.number_work();
    if (threadIdx.x == C::kThreads - 1) shared.first_claim = first_claim;
    if constexpr (kHopper) cutlass::arch::fence_view_async_shared();  // TMA is about to overwrite the scratch
    __syncthreads();
    let_next_kernel_start();  // not sooner: the combine reads a counter that the previous kernel clears
    run_roles(shared.pipe, kernel, args.gemms, args.tuning);
  }
};

}  // namespace moe
