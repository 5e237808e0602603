// Attention on sequences whose scores all fit in the cache.
//
// It needs no running softmax and no partial sums, so each result goes from registers to its place.
// It applies a window and a softmax itself. For any other option, the caller gives it a function
// that works on a column: a tile with a lane for each of a vector's worth of queries.
#pragma once

#include "kernels/common/attention.h"
#include "kernels/cpu/simd/lookahead.h"

#include <c10/util/FunctionRef.h>

namespace jagged::kernels::cpu::CPU_CAPABILITY {

// One head of one sequence.
struct ShortHead {
  int64_t queries, keys, head_size, value_size;
  Range window; // the values of (key - query) at which a key is seen
  float scale;
  Tile<const float> query, key, value;
  Tile<float> logsumexp; // one column

  static bool serves_forward(const Attention& problem, int64_t queries, int64_t keys);
  static bool serves_backward(const Attention& problem, int64_t queries, int64_t keys);
  static bool is_plain(const Attention& problem); // and so needs no function
};

struct ShortGradients {
  Tile<const float> output;
  const float* delta; // for each query
  Tile<float> query, key, value;
};

class ShortAttention {
 public:
  // Turns scaled products into weights, and writes the logsumexp. Returns, for each query, the
  // factor by which its weights are yet to be multiplied.
  using Weigh = c10::function_ref<const float*(Range query, Range key, Tile<float> column)>;
  // Turns scaled products into weights, and the weights' gradients into the products'.
  using Differentiate =
      c10::function_ref<void(Range query, Range key, Tile<float> weights, Tile<float> gradients)>;

  explicit ShortAttention(Lookahead& ahead) : ahead_(ahead) {}

  void forward(const ShortHead& head, Tile<float> output, Weigh weigh);
  void backward(const ShortHead& head, const ShortGradients& gradients,
                Differentiate differentiate);

 private:
  Lookahead& ahead_;
  Scratch<float> query_lanes_, grad_lanes_, weights_, score_gradients_;
};

} // namespace jagged::kernels::cpu::CPU_CAPABILITY
