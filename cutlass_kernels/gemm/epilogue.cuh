// Adds the bias and an adapter's share, applies the activation, rounds once to Element and stores a consumer's tile.
//
// The accumulators hold the tile transposed, so it passes through shared memory a few tokens at a time: in as
// transposed 8 x 8 matrices, out as whole rows. Two buffers alternate, which takes one barrier a pass. For FP8's second
// GEMM, the rows are quantised on their way out, unless an adapter must read them first.
#pragma once

#include "adapter/expand.cuh"
#include "gemm/instructions.cuh"

namespace moe {

// kTokens are the most that a consumer has.
template <class C, class Op, int kTokens = C::kTokens>
struct Epilogue {
  using Element = typename C::Element;
  using Sums = Accumulators<kTokens>;
  static constexpr int kRowBytes = Op::kColumns * sizeof(Element);
  static constexpr int kRowVectors = kRowBytes / 16;
  static constexpr int kPassTokens = kStagingBytes / kRowBytes;

  static constexpr bool kQuantizes = Stages<C>::kPromotes && Op::kActivation != Activation::none && !C::kAdapted;

  // Applied last: all of a wide tile's sums at once would spill.
  static constexpr float kFactor = kSumFactor<typename C::Format, Element>;

  static constexpr int kHalfRows = Op::kInterleaved ? 2 : 1;  // times the columns

  // Passes are made for so many rows, if the tile has fewer.
  const int least_rows = 0;

  // Without WGMMA there are no registers to spare for what the compiler would work out from this before the products.
  const u32 thread = kHopper ? threadIdx.x : thread_index_here();

  MOE_DEVICE int lane() const { return thread % 32; }

  // The weight row of which this lane reads one value for its warp, whose rows are 16 of each block.
  MOE_DEVICE int own_row(int column) const {
    return Op::block_row(column, lane() / 16) + thread / 32 % 4 * 16 + lane() % 16;
  }

  MOE_DEVICE BlockPlace lanes_row(const Gemm& gemm, const Work& work, int column) const {
    const int row = min(own_row(column), kHalfRows * gemm.columns - 1);
    return {work.expert, 1 + Op::kHalves, Op::kHalves * (lane() / 16), row};
  }

  // Where registers allow, this is read before the tile's products, so that `run` does not wait for memory.
  MOE_DEVICE float early_scale(const Gemm& gemm, const Work& work, int column) const {
    if constexpr (C::Format::kScalesSums && C::Format::kExpands) {
      return *C::Format::sum_scale(gemm, lanes_row(gemm, work, column));
    }
    return 0.0f;
  }

  // Calls `apply(sum, value)` on each accumulator, with the value that a lane holds for its weight row.
  template <class Apply>
  MOE_DEVICE void by_row(Sums& sums, float held, Apply apply) const {
#pragma unroll
    for (int part = 0; part < 4; ++part) {
      const float value = __shfl_sync(kAllLanes, held, 8 * part + lane() / 4);
#pragma unroll
      for (int i = 0; i < 2 * Sums::kOctets; ++i) apply(sums.at(part / 2, part % 2, i / 2, i % 2), value);
    }
  }

  // One register of the 8 x 8 matrix of outputs whose columns start at 8 * vector(block, half).
  MOE_DEVICE u32 outputs(Sums& sums, int block, int half, int octet, ActivationArgs args) const {
    float out[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const auto sum = [&](int block, int half) { return sums.at(block, half, octet, i) * kFactor; };
      if constexpr (Op::kInterleaved) {
        // Even rows are gates. Their lanes finish the first half's channels, and the odd rows' lanes the second's.
        const bool odd = lane() / 4 % 2;
        const float first = sum(block, 0), second = sum(block, 1);
        const float other = __shfl_xor_sync(kAllLanes, odd ? first : second, 4);
        out[i] = activate<Op::kActivation>(odd ? other : first, odd ? second : other, args);
      } else if constexpr (Op::kGated) {
        out[i] = activate<Op::kActivation>(sum(0, half), sum(1, half), args);
      } else {
        out[i] = activate<Op::kActivation>(sum(block, half));
      }
    }
    const u32 packed = pack<Element>(out[0], out[1]);
    if constexpr (!Op::kInterleaved) return packed;
    const int channel = lane() / 4;
    return __shfl_sync(kAllLanes, packed, (channel % 4 * 2 + channel / 4) * 4 + lane() % 4);
  }

  MOE_DEVICE int vector(int block, int half) const {
    const int warp = thread / 32 % 4;
    return Op::kInterleaved ? block * 4 + warp : (Op::kGated ? 0 : block * 8) + warp * 2 + half;
  }

  static MOE_DEVICE uint4* staged(char* buffer, int token, int vector) {
    return reinterpret_cast<uint4*>(buffer + token * kRowBytes + (vector ^ token % 8) * 16);
  }

  MOE_DEVICE void stage_octet(char* buffer, Sums& sums, int octet, ActivationArgs args) const {
#pragma unroll
    for (int block = 0; block < (Op::kGated ? 1 : 2); ++block) {
      const auto block_of = [&](int half) { return Op::kGated ? half : block; };
      store_transposed(outputs(sums, block_of(0), 0, octet, args), outputs(sums, block_of(1), 1, octet, args),
                       [&](int half, int row) {
                         return staged(buffer, octet * 8 % kPassTokens + row, vector(block_of(half), half));
                       });
    }
  }

  // With kCohorts, `order` names each row's place in the output.
  MOE_DEVICE void store_pass(char* staging, const Gemm& gemm, const Work& work, int column, int first,
                             const int* order) const {
    constexpr int kTokensAtOnce = kWarpgroupThreads / kRowVectors;
    const int token = thread % kWarpgroupThreads / kRowVectors, vector = thread % kRowVectors;
    const int rows = column + vector * 8 < gemm.columns ? work.rows - token : 0;
    Element* out =
        static_cast<Element*>(gemm.out) + i64(C::kCohorts ? 0 : work.row + token) * gemm.columns + column + vector * 8;
#pragma unroll
    for (int i = 0; i < kPassTokens; i += kTokensAtOnce) {
      const uint4 values = *staged(staging, token + i, vector);
      if (first + i >= rows) continue;
      const i64 place = C::kCohorts ? i64(__ldca(order + work.row + token + first + i)) * gemm.columns
                                    : u32((first + i) * gemm.columns);
      *reinterpret_cast<uint4*>(out + place) = values;
    }
  }

  // A scale covers 128 columns. Under a gate those are both consumers', which then divide the tokens instead.
  MOE_DEVICE void quantize_pass(Staging* stagings, int consumer, int buffer, const Gemm& gemm, const Work& work,
                                int column, int first) const {
    static_assert(!Op::kGated || C::kConsumers == 2);
    const int vector = thread % 16, owner = Op::kGated ? vector / 8 : consumer;
    const auto token = [&](int i) { return (Op::kGated ? 2 * i + consumer : i) * 8 + thread % kWarpgroupThreads / 16; };
    const auto load = [&](int i) { return *staged(stagings[owner][buffer], token(i), vector % kRowVectors); };
    const uint4 values[2] = {load(0), load(1)};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int row = first + token(i);
      char* out = static_cast<char*>(gemm.out) + i64(work.row + row) * C::Format::token_bytes(gemm.columns);
      C::Format::template quantize<Element, 1>({values[i]}, out, (Op::kGated ? work.column : column) + vector * 8,
                                               gemm.columns, row < work.rows);
    }
  }

  MOE_DEVICE void run(Staging* stagings, int consumer, int& buffer, const Gemm& gemm, const Work& work, int column,
                      Sums& sums, float scale, ActivationArgs args, const int* order, const LowRank<Element>* low_rank,
                      FetchedChunk<kTokens>& chunk) const {
    if constexpr (C::Format::kScalesSums) {
      if (gemm.sum_scales) {
        if constexpr (!C::Format::kExpands) scale = *C::Format::sum_scale(gemm, lanes_row(gemm, work, column));
        by_row(sums, C::Format::factor(scale), [](float& sum, float factor) { sum *= factor; });
      }
    }
    if (gemm.bias) {
      const BlockPlace place = lanes_row(gemm, work, column);
      const i64 first = i64(place.expert * place.halves + place.half) * kHalfRows * gemm.columns;
      // Past the last column, it would count towards a token's scale.
      const bool counts = !kQuantizes || own_row(column) == place.row;
      by_row(sums, counts ? float(static_cast<const Element*>(gemm.bias)[first + place.row]) * (1.0f / kFactor) : 0.0f,
             [](float& sum, float bias) { sum += bias; });
    }
    if constexpr (C::kAdapted) Expand<Element, Op, kTokens>{*low_rank, gemm, work, column}.add(sums, kFactor, chunk);
#pragma unroll
    for (int first = 0; first < kTokens; first += kPassTokens) {
      if (first >= work.rows && first >= least_rows) break;
      char* staging = stagings[consumer][buffer ^= 1];
#pragma unroll
      for (int octet = first / 8; octet < min((first + kPassTokens) / 8, Sums::kOctets); ++octet) {
        stage_octet(staging, sums, octet, args);
      }
      kQuantizes&& Op::kGated ? sync_consumers<2>() : sync_consumer(consumer);
      if constexpr (kQuantizes) {
        quantize_pass(stagings, consumer, buffer, gemm, work, column, first);
      } else {
        store_pass(staging, gemm, work, column, first, order);
      }
    }
  }
};

}  // namespace moe
