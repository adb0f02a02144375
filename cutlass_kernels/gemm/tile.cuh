// The tile kernel: one grouped GEMM over rows that `offsets` divides among the experts.
//
// An expert's rows are cut into the fewest tiles that hold them, all about as wide. The blocks of a cluster take the
// same weights and half the rows each. Clusters claim tiles from a counter, in an order that keeps a wave's operands in
// L2: by sweep, by expert, by band of row tiles, by column, by row. A sweep takes an equal part of each expert's rows,
// and so about the same tokens. No cluster waits for another. Each output is summed by one thread over the whole depth,
// so its bits do not depend on the schedule or on the other rows.
//
// With kCohorts the rows are tokens, and a tile's depth runs over several experts; see spread.cuh.
//
// An offset below an earlier one counts as equal to it, so no row has two experts.
#pragma once

#include "common/grid.cuh"
#include "gemm/roles.cuh"
#include "routing/head_start.cuh"
#if !MOE_HOPPER
#include "gemm/multistage.cuh"
#endif

namespace moe {

template <class C>
struct TileGemm : TileWalk {
  static constexpr int kGemms = 1;
  static_assert(!C::kAdapted || !(C::kTurned || C::kCohorts));

  struct Cohorts {
    const u32* members;
    const int* order;
    int experts;
  };

  struct Args {
    Gemm gemm;
    TensorMap tokens;  // (bytes, rows), without kGather
    Tuning tuning;
    HeadStart head_start;
    Cohorts cohorts;        // with kCohorts, whose tokens are one expert's rows to the scheduler
    const float* inverses;  // of a narrowing format's units
    const int* offsets;     // [experts + 1], or null for one expert with all rows
    const int* sources;     // with kGather: each row's place in gemm.input, or null for its own
    int* claimed;           // starts at zero
    int experts, rows;
    int first_column, columns;  // those that this launch computes
    int tile_rows;              // the most that a block takes: a multiple of kTokenStep, up to kTokens
    int band;                   // row tiles in a band
    int sweeps;
    int zero_rest;                          // whether to clear the rows that belong to no expert
    int leads;                              // see `Early`
    LowRank<typename C::Element> low_rank;  // with kAdapted
  };

  // The first block of a cluster posts its claims to the others. It cannot get more tiles ahead of them than the
  // pipeline has stages, so a longer ring needs no acknowledgements.
  static constexpr int kMailboxes = 16;
  static_assert(C::kStages + 3 < kMailboxes);

  struct Shared {
#if MOE_HOPPER
    Pipeline<C> pipe;
#else
    MultistageMemory<C> pipe;
#endif
    Barrier::ValueType posted[kMailboxes];
    int mail[kMailboxes];
  };

  const Args& args;
  Shared& shared;
  Cursor<kMailboxes> mailbox{0};

  MOE_DEVICE int offset(int expert) const {
    return args.offsets ? clamp(args.offsets[min(expert, args.experts)], 0, args.rows) : expert > 0 ? args.rows : 0;
  }

  // Neighbouring clusters share a path to L2. So the even ones take the first tiles, which spreads a wave that is
  // short.
  static MOE_DEVICE int first_tile() {
    const int cluster = blockIdx.x / C::kCluster, clusters = gridDim.x / C::kCluster;
    return cluster % 2 * ceil_div(clusters, 2) + cluster / 2;
  }

  MOE_DEVICE int claim() {
    if (first_expert < 0) return first_tile();
    int tile = 0;
    if (C::kCluster == 1 || cute::block_rank_in_cluster() == 0) {
      if (lane_index() == 0) tile = gridDim.x / C::kCluster + atomicAdd(args.claimed, 1);
      tile = uniform(tile);
      if (C::kCluster > 1 && lane_index() > 0 && lane_index() < C::kCluster) {
        cute::store_shared_remote(tile, cute::cast_smem_ptr_to_uint(&shared.mail[mailbox.index]),
                                  cute::cast_smem_ptr_to_uint(&shared.posted[mailbox.index]), lane_index());
      }
    } else {
      if (lane_index() == 0) Barrier::arrive_and_expect_tx(&shared.posted[mailbox.index], sizeof(int));
      wait(shared.posted[mailbox.index], mailbox.phase);
      tile = shared.mail[mailbox.index];
    }
    __syncwarp();
    mailbox.advance();
    return tile;
  }

  MOE_DEVICE int count_row_tiles(int rows) const {
    return (u32(rows) + args.tile_rows * C::kCluster - 1) / (args.tile_rows * C::kCluster);
  }

  // The first of an expert's row tiles in a sweep.
  MOE_DEVICE int sweep_start(int row_tiles, int sweep) const { return u32(row_tiles) * sweep / args.sweeps; }

  // Moves on to the next 32 experts, if there are any.
  MOE_DEVICE bool advance(int column_tiles) {
    if ((first_expert += 32) >= args.experts) {
      if (++sweep == args.sweeps) return false;
      first_expert = 0;
    }
    const int start = first_expert == 0 ? offset(0) : __shfl_sync(kAllLanes, end, 31);
    end = max(start, offset(first_expert + lane_index() + 1));
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) end = max(end, __shfl_up_sync(kAllLanes, end, distance));
    begin = __shfl_up_sync(kAllLanes, end, 1);
    if (lane_index() == 0) begin = start;
    const int row_tiles = count_row_tiles(end - begin);
    tiles = (sweep_start(row_tiles, sweep + 1) - sweep_start(row_tiles, sweep)) * column_tiles;
    tiles_end = __shfl_sync(kAllLanes, tiles_end, 31) + warp_inclusive_sum(tiles);
    return true;
  }

  MOE_DEVICE Work next() {
    const int columns = tile_columns<C>(args.gemm), column_tiles = ceil_div(args.columns, columns);
    int tile = claim();
    while (tile >= __shfl_sync(kAllLanes, tiles_end, 31)) {
      if (!advance(column_tiles)) return {-1};
    }
    const int lane = __ffs(__ballot_sync(kAllLanes, tile < tiles_end)) - 1;
    const auto experts = [&](int value) { return __shfl_sync(kAllLanes, value, lane); };
    tile -= experts(tiles_end - tiles);
    const int rows = experts(end - begin), row_tiles = count_row_tiles(rows), swept = experts(tiles) / column_tiles;

    const int band = ceil_div(swept, ceil_div(swept, args.band));
    const int band_start = tile / (band * column_tiles) * band, band_rows = min(band, swept - band_start);
    tile -= band_start * column_tiles;
    const int row_tile = sweep_start(row_tiles, sweep) + band_start + tile % band_rows;

    Work work{0, first_expert + lane, args.first_column + tile / band_rows * columns};
    work.steps = ceil_div(args.gemm.depth, Pipeline<C>::kStepDepth);
    if constexpr (C::kCohorts) {
      static_assert(C::kCluster == 1);  // a pair would have more members, which costs what it gains
      work.row = row_tile * args.tile_rows, work.rows = min(rows - work.row, args.tile_rows);
      work.members = args.cohorts.members[row_tile], work.steps *= __popc(work.members);
      return work;
    }
    // Rows are dealt out in units that keep the blocks of a cluster equally wide.
    constexpr int kUnit = C::kTokenStep * C::kCluster;
    const int units = (u32(rows) + kUnit - 1) / kUnit, each = units / row_tiles, extra = units % row_tiles;
    const int width = (each + (row_tile < extra)) * C::kTokenStep;
    const int rank = C::kCluster > 1 ? cute::block_rank_in_cluster() : 0;
    const int row = (row_tile * each + min(row_tile, extra)) * kUnit + rank * width;
    work.row = experts(begin) + row, work.rows = clamp(rows - row, 0, width);
    return work;
  }

  MOE_DEVICE void load_tokens(Cursor<C::kStages>& cursor, const Work& work) {
    if constexpr (C::kGather) {
      // Only the plain grouped GEMM takes a user's places.
      Gather<C>::template run<C::Format::kPlanes == 0>(shared.pipe, cursor, args.gemm, work, args.sources);
    } else {
      load_token_boxes(shared.pipe, cursor, args.tokens, work);
    }
  }

  MOE_DEVICE void clear_rows(int from, int to) const {
    constexpr int kThreads = C::kConsumers * kWarpgroupThreads;
    const i64 vectors = args.gemm.columns / 8;
    const int thread = blockIdx.x * kThreads + threadIdx.x % kThreads;
    for (i64 i = from * vectors + thread; i < to * vectors; i += gridDim.x * kThreads) {
      static_cast<uint4*>(args.gemm.out)[i] = {};
    }
  }

  MOE_DEVICE void begin_consumer() const {
    if (!args.zero_rest) return;
    int last = 0;
    for (int expert = lane_index(); expert <= args.experts; expert += 32) last = max(last, offset(expert));
    clear_rows(0, offset(0));
    clear_rows(__reduce_max_sync(kAllLanes, last), args.rows);
  }

  MOE_DEVICE bool merge(const Work&, Accumulators<C::kTokens>&) const { return true; }
  MOE_DEVICE void finished(const Work&) const {}

  static MOE_DEVICE void run(const Args& args) {
    extern __shared__ __align__(1024) char memory[];
    static_assert(sizeof(Shared) <= C::kSharedBytes);
    Shared& shared = *reinterpret_cast<Shared*>(memory);
    if (!args.leads) let_next_kernel_start();
#if MOE_HOPPER
    if (threadIdx.x == 0) {
      for (auto& posted : shared.posted) Barrier::init(&posted, 1);
      shared.pipe.init();
    }
    if (threadIdx.x == 32) {
      prefetch_map(args.gemm.weight[0]);
      prefetch_map(args.gemm.weight[1]);
      if constexpr (!C::kGather) prefetch_map(args.tokens);
    }
#endif
    // A prefetch holds no data, so it need not wait.
    if (threadIdx.x / 32 == 2 && lane_index() < args.experts) args.head_start.prefetch(lane_index(), lane_index());
    __syncwarp();
    C::kCluster > 1 ? cute::cluster_sync() : __syncthreads();
    wait_for_previous_kernel();
    if (args.leads) let_next_kernel_start();
    // Brings the offsets into L1 all at once, for the scheduler's walk.
    if (args.offsets && threadIdx.x * 32 <= args.experts) prefetch_to_l1(args.offsets + threadIdx.x * 32);

    TileGemm kernel{{}, args, shared};
#if MOE_HOPPER
    run_roles(shared.pipe, kernel, &args.gemm, args.tuning);
#else
    C::Ops::visit(0, [&](auto op) MOE_INLINE { run_multistage<C, decltype(op)>(shared.pipe, kernel); });
#endif
    // A block's shared memory must outlive its partner's last write to it.
    if constexpr (C::kCluster > 1) {
      __syncwarp();
      cute::cluster_sync();
    }
  }
};

}  // namespace moe
