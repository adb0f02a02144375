// y[t] = sum over j of weights[t, j] * (x[rows[t, j]] + bias[ids[t, j]]), plus sigmoid(gate[t]) * shared[t].
//
// A block takes a span of one token's columns, and a thread kVectors vectors of kWidth values, with the loads of kBatch
// slots in flight. Lane j of each warp reads the j-th of those slots for all. The sum is fp32, in slot order with the
// shared expert last, and is rounded once. A slot whose row lies outside x is skipped, whatever its weight.
//
// After the stream kernel it reads rows and weights as soon as they are `ready`, and waits for that kernel's end only
// before it reads x. An `early` launch runs beside the down GEMM, and only its last block waits for that.
#pragma once

#include "common/grid.cuh"
#include "common/lanes.cuh"

namespace moe {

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
    int vectors;                   // in a row
    int spans;                     // blocks a token
    int first_vector, end_vector;  // of those that this launch sums
    int early;                     // whether the kernel before is a GEMM that `leads`, and writes only other columns
  };

  static MOE_DEVICE void add(float (&sum)[C::kWidth], float weight, const Vector& vector) {
#pragma unroll
    for (int i = 0; i < C::kWidth; ++i) sum[i] = fmaf(weight, float(vector.values[i]), sum[i]);
  }

  static MOE_DEVICE void run(const Args& args) {
    const int token = blockIdx.x / args.spans;
    const int first = args.first_vector + blockIdx.x % args.spans * C::kVectors * blockDim.x + threadIdx.x;
    const auto column = [&](int v) { return first + v * int(blockDim.x); };
    const auto load = [&](const Vector* table, int row, int v) {
      return row >= 0 && column(v) < args.end_vector ? table[i64(row) * args.vectors + column(v)] : Vector{};
    };
    let_next_kernel_start();
    if (args.ready) {
      wait_for_count(args.ready, 1);
    } else if (!args.early || blockIdx.x == gridDim.x - 1) {
      wait_for_previous_kernel();
    }

    float sums[C::kVectors][C::kWidth] = {};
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
      if (args.ready) wait_for_previous_kernel();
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
      if (column(v) < args.end_vector) args.y[i64(token) * args.vectors + column(v)] = result;
    }
  }
};

}  // namespace moe
