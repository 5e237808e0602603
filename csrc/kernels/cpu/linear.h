// Linear layers on packed weights, and the steps between them. Only the CPU has these kernels.
#pragma once

#include <array>
#include <cstdint>
#include <span>

namespace jagged::kernels::cpu {

// Packed weights are 32-bit words, each of which holds G = 1, 2 or 4 weights of one output column.
// Their shape is (columns / 16, depth / (16 G), 16, 16), and weight g of word [p][c][w][n] belongs
// to output column 16 p + n and input column 16 (G c + g) + w. Zeros fill the columns up to a
// multiple of 32, and the depth up to one of 16 G. The layout is the same on every CPU.
constexpr int64_t kPanel = 16;
constexpr int64_t kPanelPair = 2 * kPanel;

// A run is this many words of int8 weights, from a multiple of it on. In the same half of its
// words, the positive weights sum to kInt8RunSum at most, and so do the negative ones. Their
// products with inputs of 7 bits then sum to less than 2^15, which spares a CPU without dot
// products most of its widening.
constexpr int kInt8Run = 2;
constexpr int kInt8RunSum = 258;

enum class WeightType : uint8_t { Float32, BFloat16, Int8 };
enum class Activation : uint8_t { None, Relu, Gelu, GeluTanh, Silu };

// The weights before they were rounded to int8. The few inputs of a row that are much larger than
// the rest are multiplied by these, since in int8 they would leave the others no precision.
struct ExactWeights {
  // One input's weight for each column, and then zeros up to a multiple of 32.
  virtual const float* of_input(int64_t input) const = 0;

 protected:
  ~ExactWeights() = default;
};

// out (rows, columns) = activation(x @ weights + bias) + residual
struct Projection {
  int64_t columns;
  const void* weights;
  const float* scales; // for int8, (2, columns): each column's scale, and the sum of its weights
  const float* bias;   // or null
  float* out;
  // If not 0, the weights are not packed, but a float32 matrix of (columns, depth) with these
  // strides. Such a projection must be the only one.
  int64_t column_stride = 0, depth_stride = 0;
  const ExactWeights* exact = nullptr; // for int8
  // The weights are packed as bfloat16. For a float32 product, that must have changed none of them.
  bool is_halved = false;
};

// Layer norm, or RMS norm if it is not centred, of each row.
struct RowNorm {
  const float *weight, *bias; // each may be null
  float eps;
  bool is_centred;
  float* out; // contiguous. Before a product it may be null.
};

// Projections that share an input. It is converted to the weights' type once, for all of them.
struct Linear {
  WeightType type;
  int64_t rows, depth;
  const float* x;
  int64_t row_stride;
  std::span<const Projection> projections;
  Activation activation = Activation::None;
  const float* residual = nullptr; // contiguous, and only for a single projection
  bool multiplies = false;         // by the residual, in place of adding it
  float* slopes = nullptr;         // gets the activation's derivative; like `residual` in form
  // There are two projections with one `out`, which gets activation(first) * second.
  bool is_gated = false;
  const RowNorm* norm = nullptr; // of x, before the products
  // If false, int8 and bfloat16 run as on a CPU that has no dot products for them.
  bool uses_dot_products = true;
};

// With the halves (a, b) of each row of x, out = x * cos + (-b, a) * sin.
struct Rotary {
  using Sizes = std::array<int64_t, 3>;
  template <class T>
  struct Rows {
    T* data;
    Sizes strides;
  };

  Sizes sizes; // of the dims before the last
  int64_t half;
  Rows<const float> x, cos, sin;
  Rows<float> out;
};

struct LinearKernels {
  void (*linear)(const Linear&);
  void (*row_norm)(int64_t rows, int64_t depth, const float* x, const RowNorm&);
  void (*rotary)(const Rotary&);
};

const LinearKernels& linear_kernels();

} // namespace jagged::kernels::cpu
