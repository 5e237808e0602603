// How a row of inputs becomes bytes. It depends on that row alone.
#pragma once

#include "kernels/cpu/simd/rowwise.h"

#include <bit>
#include <cmath>
#include <vector>

namespace jagged::kernels::cpu::CPU_CAPABILITY {

// An input that is left out of its row's bytes; see ExactWeights.
struct Outlier {
  int64_t row, input;
  float value;
  const float* weights = nullptr;
};

struct RowExtent {
  float lowest, highest; // NaN if any element is not finite
  float energy;          // the sum of squares

  static RowExtent of(const float* row, int64_t depth) {
    using V = Vec<float>;
    std::array<V, 2> low{V(0), V(0)};
    std::array<V, 2> high = low, squares = low, poison = low;
    const auto visit = [&](int i, const V& x) C10_ALWAYS_INLINE_ATTRIBUTE {
      low[i] = at::vec::clamp_max(low[i], x);
      high[i] = at::vec::clamp_min(high[i], x);
      squares[i] = at::vec::fmadd(x, x, squares[i]);
      poison[i] = at::vec::fmadd(x, V(0), poison[i]);
    };
    int64_t k = 0;
    for (; k + 2 * kLanes<float> <= depth; k += 2 * kLanes<float>) {
      visit(0, fetch(row + k));
      visit(1, fetch(row + k + V::size()));
    }
    along_row(depth - k, [&](int64_t n, int64_t count) { visit(0, fetch(row + k + n, count)); });
    const auto least = [](const V& a, const V& b) { return at::vec::clamp_max(a, b); };
    const auto most = [](const V& a, const V& b) { return at::vec::clamp_min(a, b); };
    const float energy = sum_of_lanes(squares[0] + squares[1]);
    const float flaw = std::isfinite(energy) ? 0 : sum_of_lanes(poison[0] + poison[1]);
    return {at::vec::vec_reduce_all<float>(least, least(low[0], low[1])) + flaw,
            at::vec::vec_reduce_all<float>(most, most(high[0], high[1])) + flaw, energy};
  }

  // An outlier is above 10 times the row's RMS, or holds an eighth of its energy. So a row has
  // at most 8 of them, or one for every 100 inputs.
  float bound(int64_t depth) const {
    return std::sqrt(energy * std::min(100 / static_cast<float>(depth), 0.125F));
  }
  bool has_outliers(int64_t depth) const { return std::max(-lowest, highest) > bound(depth); }
};

// Copies the row to `rest` with zeros in place of its outliers, and returns the extent of that.
// Where they held most of its energy, they may have hidden smaller ones.
inline RowExtent take_outliers(const float* row, int64_t depth, RowExtent extent, int64_t number,
                               float* rest, std::vector<Outlier>& outliers) {
  using V = Vec<float>;
  constexpr int kMostRounds = 3;
  for (int round = 0; round < kMostRounds; ++round, row = rest) {
    const V bound(extent.bound(depth));
    along_row(depth, [&](int64_t k, int64_t count) C10_ALWAYS_INLINE_ATTRIBUTE {
      const V x = fetch(row + k, count);
      const V is_large = x.abs() > bound;
      auto lanes = static_cast<uint32_t>(~(is_large & V(1)).zero_mask() & ((1 << count) - 1));
      for (; lanes != 0; lanes &= lanes - 1) {
        const int64_t input = k + std::countr_zero(lanes);
        outliers.push_back({number, input, row[input]});
      }
      store(rest + k, V::blendv(x, V(0), is_large), count);
    });
    const float before = std::exchange(extent, RowExtent::of(rest, depth)).energy;
    if (extent.energy > before / 2 || !extent.has_outliers(depth)) {
      break;
    }
  }
  return extent;
}

// A row of bytes stands for scale * (byte - zero).
struct Quantisation {
  float scale, zero, inverse;

  // The bytes reach one level more, since the zero is rounded up to a whole one.
  static Quantisation of(const RowExtent& extent, float least, float levels) {
    const float scale = extent.highest / levels - extent.lowest / levels;
    const float inverse = scale > 1e-30F ? 1 / scale : 0;
    return {scale, least + std::ceil(-extent.lowest * inverse), inverse};
  }
};

} // namespace jagged::kernels::cpu::CPU_CAPABILITY
