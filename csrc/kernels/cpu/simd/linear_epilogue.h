// What the linear kernel does to a block of sums before it stores them.
#pragma once

#include "kernels/cpu/simd/activations.h"
#include "kernels/cpu/simd/linear_blocks.h"
#include "kernels/cpu/simd/quantisation.h"

namespace jagged::kernels::cpu::CPU_CAPABILITY {

// Where a block's results go, and what is done to them first.
struct Target {
  const Projection& projection;
  Activation activation;
  float* slopes;      // of the activation, or null
  const float* other; // shaped as the results, or null
  bool multiplies;    // by `other`, which is otherwise added
  int64_t row, rows, column;
};

// Turns sums of products of bytes into floats. The outliers' rows count from `first`.
inline void dequantise(Block& block, const Target& target, const Quantisation* quantisations,
                       std::span<const Outlier> outliers, int64_t first) {
  const int64_t columns = target.projection.columns;
  for (int64_t n = 0; n < kColumns && target.column + n < columns; n += kWidth) {
    const int64_t column = target.column + n;
    const int64_t count = std::min(kWidth, columns - column);
    const Floats scale = fetch(target.projection.scales + column, count);
    const Floats total = fetch(target.projection.scales + columns + column, count);
    int32_t* const sums = &block.words[n];
#pragma GCC unroll 2
    for (int64_t r = 0, rows = target.rows; r < rows; ++r) {
      const Quantisation q = quantisations[r];
      const Floats sum =
          at::vec::convert_to_fp_of_same_size<float>(Words::loadu(sums + r * kColumns));
      as_words(at::vec::fmadd(Floats(-q.zero), total, sum) * (scale * Floats(q.scale)))
          .store(sums + r * kColumns);
    }
    for (const Outlier& outlier : outliers) {
      int32_t* const sum = sums + (outlier.row - first) * kColumns;
      as_words(at::vec::fmadd(Floats(outlier.value), fetch(outlier.weights + column),
                              as_floats(Words::loadu(sum))))
          .store(sum);
    }
  }
}

template <Activation kKind, bool kPartial, bool kSlopes>
void finish_as(const Block& block, const Target& target) {
  const Projection& projection = target.projection;
  const int64_t stride = projection.columns;
  const float* const other = target.other;
  float* const slopes = target.slopes;
  const bool multiplies = target.multiplies;
  for (int64_t n = 0; n < kColumns && target.column + n < stride; n += kWidth) {
    const int64_t column = target.column + n;
    const int64_t count = kPartial ? std::min(kWidth, stride - column) : kWidth;
    const Floats bias = projection.bias ? fetch(projection.bias + column, count) : Floats(0);
    float* const out = projection.out;
    int64_t at = target.row * stride + column;
#pragma GCC unroll 2
    for (int64_t r = 0, rows = target.rows; r < rows; ++r, at += stride) {
      const Floats sum = as_floats(Words::loadu(&block.words[r * kColumns + n])) + bias;
      Floats y = activate<kKind>(sum);
      if constexpr (kSlopes) {
        store(slopes + at, slope<kKind>(sum), count);
      }
      if (other != nullptr) {
        y = multiplies ? y * fetch(other + at, count) : y + fetch(other + at, count);
      }
      store(out + at, y, count);
    }
  }
}

inline void finish(const Block& block, const Target& target) {
  const bool is_partial = target.column + kColumns > target.projection.columns;
  unroll<5>([&](auto i) {
    if (constexpr auto kKind = static_cast<Activation>(i()); kKind == target.activation) {
      const auto plain =
          is_partial ? finish_as<kKind, true, false> : finish_as<kKind, false, false>;
      const auto sloped = is_partial ? finish_as<kKind, true, true> : finish_as<kKind, false, true>;
      (target.slopes == nullptr ? plain : sloped)(block, target);
    }
  });
}

} // namespace jagged::kernels::cpu::CPU_CAPABILITY
