#pragma once

#include "core/primitives.h"

namespace jagged {

// Attention within each sequence, on (rows, heads, features).
struct AttentionCall {
  Tensor query, key, value, query_offsets, key_offsets;
  // Added to the scores: (heads or 1, key rows), or (heads or 1, cells) with the queries major.
  OptionalTensor key_bias, pair_bias;
  OptionalTensor seed;
  double scale = 1;
  double dropout_p = 0;
  // See kernels::Attention.
  prim::Bound left, right;
  bool align_end = false;
  bool same_lengths = false; // known of the queries and keys
};

inline double default_scale(const Tensor& query) {
  return 1 / std::sqrt(static_cast<double>(
                 std::max<int64_t>(query.sym_size(-1).guard_int(__FILE__, __LINE__), 1)));
}

// Takes boolean masks as biases too, and draws the seed. Fused wherever that can serve.
Tensor attend(AttentionCall call);

// By one of ATen's variable-length CUDA kernels, or nothing where none can serve. It takes a call
// that has been checked.
OptionalTensor attend_with_aten(const AttentionCall& call);

// From the primitives for two ragged dims: differentiable in everything, to any order, on any
// device, but it holds all the scores.
Tensor attend_unfused(const AttentionCall& call);

} // namespace jagged
