// The linear kernel against sums in double, in every format that this CPU can run.
#include "kernels/cpu/linear.h"

#include <gtest/gtest.h>

#include <bit>
#include <cmath>
#include <numbers>
#include <random>
#include <vector>

namespace jagged::kernels::cpu {
namespace {

double activated(Activation kind, double x) {
  switch (kind) {
    case Activation::Relu:
      return std::max(x, 0.0);
    case Activation::Gelu:
      return x / 2 * std::erfc(-x / std::numbers::sqrt2);
    case Activation::GeluTanh:
      return x / 2 * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x)));
    case Activation::Silu:
      return x / (1 + std::exp(-x));
    case Activation::None:
      break;
  }
  return x;
}

// Integers up to 127, which every type holds exactly, so that only the input is rounded.
std::vector<uint32_t> packed(WeightType type, const std::vector<float>& weights, int64_t columns,
                             int64_t depth) {
  const int64_t in_word = type == WeightType::Int8 ? 4 : type == WeightType::BFloat16 ? 2 : 1;
  const int64_t groups = (depth - 1) / (in_word * kPanel) + 1;
  std::vector<uint32_t> words(((columns - 1) / kPanelPair + 1) * kPanelPair * groups * kPanel, 0);
  for (int64_t n = 0; n < columns; ++n) {
    for (int64_t k = 0; k < depth; ++k) {
      const float weight = weights[n * depth + k];
      const uint32_t bits = in_word == 4 ? static_cast<uint8_t>(static_cast<int8_t>(weight))
                                         : std::bit_cast<uint32_t>(weight) >> (32 - 32 / in_word);
      const int64_t group = n / kPanel * groups + k / kPanel / in_word;
      words[(group * kPanel + k % kPanel) * kPanel + n % kPanel] |=
          bits << (k / kPanel % in_word * 32 / in_word);
    }
  }
  return words;
}

class Columns final : public ExactWeights {
 public:
  Columns(const std::vector<float>& weights, int64_t columns, int64_t depth)
      : stride_(columns + 2 * kPanelPair), numbers_(stride_ * depth, 0) {
    for (int64_t i = 0; i < columns * depth; ++i) {
      numbers_[i % depth * stride_ + i / depth] = weights[i];
    }
  }
  const float* of_input(int64_t input) const override { return &numbers_[input * stride_]; }

 private:
  int64_t stride_;
  std::vector<float> numbers_;
};

void check(Linear problem, int64_t columns, bool is_extreme, bool is_packed = true) {
  const int64_t rows = problem.rows;
  const int64_t depth = problem.depth;
  std::mt19937 random(rows + depth);
  const auto draw = [&](int64_t count, int most, float unit) {
    std::vector<float> values(count);
    for (float& value : values) {
      value = static_cast<float>(is_extreme ? most
                                            : std::uniform_int_distribution(-most, most)(random)) *
              unit;
    }
    return values;
  };
  std::vector<float> weights = draw(columns * depth, 127, 1);
  for (int64_t i = 0; problem.type == WeightType::Int8 && i < columns * depth; ++i) {
    if (const int64_t k = i % depth; k % kInt8Run != 0 || k / kPanel % 2 != 0) {
      weights[i] = std::trunc(weights[i] / 7); // so that a run stays within its sum
    }
  }
  const std::vector<float> x = draw(rows * depth, 1000, 1e-5F);
  const std::vector<float> bias = draw(columns, 100, 0.01F);
  const std::vector<float> residual = draw(rows * columns, 100, 0.01F);
  std::vector<float> scales(2 * columns, 0);
  std::fill_n(scales.begin(), columns, 1);
  for (int64_t i = 0; i < columns * depth; ++i) {
    scales[columns + i / depth] += weights[i];
  }
  const std::vector<uint32_t> words = packed(problem.type, weights, columns, depth);
  std::vector<float> out(rows * columns, NAN);
  const Columns exact(weights, columns, depth);
  Projection projection =
      is_packed
          ? Projection{columns, words.data(), scales.data(), bias.data(), out.data(), 0, 0, &exact}
          : Projection{columns, weights.data(), nullptr, bias.data(), out.data(), depth, 1};
  projection.is_halved = problem.type == WeightType::BFloat16;
  problem.x = x.data();
  problem.row_stride = depth;
  problem.projections = std::span(&projection, 1);
  problem.residual = residual.data();
  linear_kernels().linear(problem);

  // The most by which an input of up to 0.01 is rounded. Without VNNI, int8 keeps 7 bits of it.
  const double step = problem.type == WeightType::Float32 ? 2e-8
                      : problem.type == WeightType::Int8  ? 8e-5
                                                          : 4e-5;
  for (int64_t i = 0; i < rows * columns; ++i) {
    double sum = bias[i % columns];
    double reach = 0;
    for (int64_t k = 0; k < depth; ++k) {
      const double weight = weights[i % columns * depth + k];
      sum += weight * x[i / columns * depth + k];
      reach += std::abs(weight);
    }
    ASSERT_NEAR(out[i], activated(problem.activation, sum) + residual[i], 1.2 * step * reach + 1e-6)
        << rows << " x " << depth << " x " << columns << " at " << i;
  }
}

TEST(Linear, EveryFormatShapeAndActivation) {
  for (const WeightType type : {WeightType::Float32, WeightType::BFloat16, WeightType::Int8}) {
    for (const bool dots : {false, true}) {
      int turn = 0;
      for (const int64_t rows : {0, 1, 3, 5, 7, 12, 21, 200}) {
        for (const auto& [depth, columns] :
             {std::pair{1, 1}, {7, 33}, {64, 32}, {70, 17}, {40, 5}}) {
          check({.type = type,
                 .rows = rows,
                 .depth = depth,
                 .activation = static_cast<Activation>(turn++ % 5),
                 .uses_dot_products = dots},
                columns, false);
        }
      }
    }
  }
}

TEST(Linear, WeightsThatAreNotPacked) {
  for (const int64_t rows : {3, 400}) {
    check({.type = WeightType::Float32, .rows = rows, .depth = 37}, 50, false, false);
  }
}

TEST(Linear, TheLargestBytesDoNotSaturate) {
  for (const bool dots : {false, true}) {
    check({.type = WeightType::Int8, .rows = 3, .depth = 256, .uses_dot_products = dots}, 16, true);
  }
}

} // namespace
} // namespace jagged::kernels::cpu
