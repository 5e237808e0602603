// Sequences that share their pair bias, as the rows of a pair tensor do. The kernels need a bias
// for each sequence, so they take a few sequences at a time, and no copy for all of them is ever
// held.
#pragma once

#include "ops/jagged/attention/attention.h"

namespace jagged {

struct BiasChunk {
  AttentionCall call; // of these sequences alone, with their own copies of the bias
  int64_t first_query, first_key;
  // Where the copies came from: ranges of `width` cells of the shared bias, from `first_cell` on.
  int64_t first_cell, width;
  Tensor starts, offsets;

  Tensor queries_of(const Tensor& all) const;
  Tensor keys_of(const Tensor& all) const;
  // Adds the gradient of the copies to that of the shared bias. Both have a row for each head.
  void add_gradient(const Tensor& shared, const Tensor& copies) const;
};

// The call's offsets must have been checked.
void for_each_chunk(const AttentionCall& call, c10::function_ref<void(const BiasChunk&)> body);

} // namespace jagged
