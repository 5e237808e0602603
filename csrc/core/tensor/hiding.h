// Hiding a tensor's batch behind a dim of size 1, for a scope, and showing it again.
#pragma once

#include "core/tensor/wrap.h"

namespace jagged {

// A dense (batch, ...) as a tensor whose batch dim is hidden.
Tensor as_uniform(const Tensor& x);
// A dense tensor as one for each of `batch` sequences, which all share its memory.
Tensor for_each_sequence(const Tensor& shared, const SymInt& batch);

// A view with size 1 in place of the batch dim, which is dim 0 of a dense tensor.
Tensor with_batch_of_one(const Tensor& x);

// A view of a tensor with a hidden batch dim that has the batch in place of dim `one`, whose size
// is 1. With no such dim, the batch comes first. The view is dense if no dim is ragged.
Tensor with_real_batch(const Tensor& x, std::optional<int64_t> one);
// The same, where a dim is ragged.
Jagged with_real_batch(Jagged x, std::optional<int64_t> one);

// These are no views, and cost less. The first two give an operand that is only read with its batch
// first, beside its other dims or in place of a dim 0 of size 1. The others do the reverse, to a
// result that nobody else holds.
Tensor reading_batch_first(const Tensor& x);
Tensor reading_real_batch(const Tensor& x);
Tensor new_with_batch_hidden(const Tensor& x);
Tensor new_batch_of_one(const Tensor& x);

// with_real_batch(), at the place that the scope has for this tensor.
Tensor as_result(const Scope& scope, const Tensor& x);

} // namespace jagged
