// y[t] = sum over j of weights[t, j] * (x[rows[t, j]] + bias[ids[t, j]]), plus sigmoid(gate[t]) * shared[t].
//
// A block takes a span of one token's columns, and a thread kVectors vectors of kWidth values, with the loads of kBatch
// slots in flight. Lane j of each warp reads the j-th of those slots for all. The sum is fp32, in slot order with the
// shared expert last, and is rounded once. A slot whose row lies outside x is skipped, whatever its weight.
//
// After the stream kernel it reads rows and weights as soon as they are `ready`, and waits for that kernel's end only
// before it reads x.
#pragma once

#include "common/copies.cuh"
#include "common/grid.cuh"

namespace moe {

// What the spare warps of a down GEMM have combined: the first `vectors` of the first tokens[b] tokens of each block b,
// which takes tokens b, b + blocks and so on.
struct Begun {
  int* tokens;  // null if nothing is
  int blocks, vectors;
};

template <class C>
struct Combine {
  using Element = typename C::Element;
  struct alignas(sizeof(Element) * C::kWidth) Vector {
    Element values[C::kWidth];
  };

  struct Args {
    const Vector* x;
    const void* rows;
    const void* weights;
    const Vector* bias;  // read only with kBias, as is ids
    const void* ids;
    const Vector* shared;  // may be null
    const float* gate;     // may be null
    const int* ready;      // may be null: a count that the previous kernel raises once rows and weights are written
    Vector* y;
    Dtype rows_dtype, weights_dtype, ids_dtype;
    int x_rows, experts, top_k;
    int vectors;  // in a row
    int spans;    // blocks a token
    Begun begun;
  };

  static MOE_DEVICE void add(float (&sum)[C::kWidth], float weight, const Vector& vector) {
#pragma unroll
    for (int i = 0; i < C::kWidth; ++i) sum[i] = fmaf(weight, float(vector.values[i]), sum[i]);
  }

  // A warp's part of a token: the vectors in [low, high) among `first`, `first + stride` and so on.
  static MOE_DEVICE void sum(const Args& args, int token, int first, int stride, int low, int high) {
    const auto column = [&](int v) { return first + v * stride; };
    const auto wanted = [&](int v) { return u32(column(v) - low) < u32(high - low); };
    const auto load = [&](const Vector* table, int row, int v) {
      return row >= 0 && wanted(v) ? table[i64(row) * args.vectors + column(v)] : Vector{};
    };
    float sums[C::kVectors][C::kWidth] = {};
#pragma unroll 1
    for (int start = 0; start < args.top_k; start += C::kBatch) {
      const bool live = lane_index() < min(C::kBatch, args.top_k - start);
      const i64 slot = i64(token) * args.top_k + start + lane_index();
      const float given = live ? load_float(args.weights, slot, args.weights_dtype) : 0.0f;
      const int row = live ? load_index(args.rows, slot, args.rows_dtype, args.x_rows) : -1;
      const int expert = C::kBias && row >= 0 ? load_index(args.ids, slot, args.ids_dtype, args.experts) : -1;
      int rows[C::kBatch];
      Vector loaded[C::kBatch][C::kVectors];
#pragma unroll
      for (int j = 0; j < C::kBatch; ++j) rows[j] = __shfl_sync(kAllLanes, row, j);
      wait_for_previous_kernel();
#pragma unroll
      for (int j = 0; j < C::kBatch; ++j) {
#pragma unroll
        for (int v = 0; v < C::kVectors; ++v) loaded[j][v] = load(args.x, rows[j], v);
      }
#pragma unroll
      for (int j = 0; j < C::kBatch; ++j) {
        const float weight = __shfl_sync(kAllLanes, row >= 0 ? given : 0.0f, j);
        const int bias_row = C::kBias ? __shfl_sync(kAllLanes, expert, j) : -1;
#pragma unroll
        for (int v = 0; v < C::kVectors; ++v) {
          add(sums[v], weight, loaded[j][v]);
          if constexpr (C::kBias) add(sums[v], weight, load(args.bias, bias_row, v));
        }
      }
    }
#pragma unroll
    for (int v = 0; v < C::kVectors; ++v) {
      if (args.shared) add(sums[v], args.gate ? sigmoid(args.gate[token]) : 1.0f, load(args.shared, token, v));
      Vector result;
#pragma unroll
      for (int i = 0; i < C::kWidth; ++i) result.values[i] = Element(sums[v][i]);
      if (wanted(v)) args.y[i64(token) * args.vectors + column(v)] = result;
    }
  }

  // In one warp of each block of a GEMM, until `ended`. A warp holds few loads, so it asks L2 for a token ahead.
  static MOE_DEVICE void begin(const Args& args, const int& ended) {
    int count = 0;
    for (int token = blockIdx.x; token < args.x_rows / args.top_k; token += gridDim.x, ++count) {
      if (__any_sync(kAllLanes, atomicOr(const_cast<int*>(&ended), 0))) break;
      const i64 ahead = i64(token + gridDim.x) * args.top_k + lane_index();
      const bool more = lane_index() < args.top_k && ahead < args.x_rows;
      const int row = more ? load_index(args.rows, ahead, args.rows_dtype, args.x_rows) : -1;
      if (more)
        prefetch_line(static_cast<const char*>(args.weights) + ahead * (args.weights_dtype == Dtype::kFloat32 ? 4 : 2));
#pragma unroll 1
      for (int first = 0; first < args.begun.vectors; first += 32 * C::kVectors) {
        sum(args, token, first + lane_index(), 32, 0, args.begun.vectors);
        if (first == 0 && row >= 0)
          prefetch_bytes(args.x + i64(row) * args.vectors, args.begun.vectors * sizeof(Vector));
      }
    }
    if (lane_index() == 0) args.begun.tokens[blockIdx.x] = count;
  }

  static MOE_DEVICE void run(const Args& args) {
    const int token = blockIdx.x / args.spans, span = C::kVectors * blockDim.x, first = blockIdx.x % args.spans * span;
    let_next_kernel_start();
    args.ready ? wait_for_count(args.ready, 1) : wait_for_previous_kernel();
    const Begun& begun = args.begun;
    const bool is_begun = first < begun.vectors && token / begun.blocks < begun.tokens[token % begun.blocks];
    const int low = uniform(is_begun ? begun.vectors : 0);
    if (first + span > low) sum(args, token, first + threadIdx.x, blockDim.x, low, args.vectors);
  }
};

}  // namespace moe
