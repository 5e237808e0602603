// Sequences that share their pair bias, as the rows of a pair tensor do. The kernels write a
// gradient for each sequence, so the backward pass takes a few sequences at a time, and never holds
// the gradients of all.
#pragma once

#include "ops/jagged/attention/attention.h"
#include "ops/jagged/sequences.h"

namespace jagged {

// The call's pair_starts, as the kernels read them.
Tensor checked_pair_starts(const AttentionCall& call, const Sequences& queries,
                           const Sequences& keys);

struct BiasChunk {
  AttentionCall call; // of these sequences alone
  int64_t first_query, first_key;
  // On the host: where each sequence's pairs lie in the shared bias, and in the chunk's gradient.
  Tensor starts, offsets;

  Tensor queries_of(const Tensor& all) const;
  Tensor keys_of(const Tensor& all) const;
  // Adds the chunk's gradient to that of the shared bias. Both have a row for each head.
  void add_gradient(const Tensor& shared, const Tensor& own) const;
};

// The call must have been checked.
void for_each_chunk(const AttentionCall& call, c10::function_ref<void(const BiasChunk&)> body);

} // namespace jagged
