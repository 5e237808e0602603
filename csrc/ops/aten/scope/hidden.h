// What the rules of the family kInScope share. Their operands are dense or hide their batch. A rule
// that does not cover its operands raises, and the scope then runs the op on each sequence.
#pragma once

#include "ops/aten/engine/align.h"
#include "ops/aten/engine/dispatch.h"
#include "ops/aten/engine/rule.h"

namespace jagged {

// x with a hidden batch, even if all sequences share it.
Tensor hidden(const Tensor& x);
// A tensor with no dims that has one of these numbers for each sequence.
Tensor number_of_each(const Tensor& numbers);
// A size as such a tensor if it is ragged, and otherwise as a dense one.
Tensor size_as_tensor(const SymInt& size, at::Device device);
// arange() up to these lengths.
Tensor positions_in(const RaggednessPtr& lengths);

// Dim 0 of all sequences end to end, with the lengths. No other dim may be ragged.
struct Rows {
  Tensor values;
  RaggednessPtr lengths;

  explicit Rows(const Tensor& x);
  // The rows of another tensor, which must have as many.
  Tensor of(const Tensor& other) const;
  // New rows as a tensor with a hidden batch. Its dim 0 is regular if that of x was.
  Tensor wrap(const Tensor& rows) const;

 private:
  SymInt count_;
};

// Rows that have these lengths, as a tensor with a hidden batch.
Tensor wrap_hidden(const Tensor& rows, const RaggednessPtr& lengths);

// with_real_batch() for a dense tensor too, and its reverse for a batch in any dim.
Tensor with_batch_in(const Tensor& x, int64_t dim);
Tensor with_one_in(const Tensor& batch, int64_t dim);

// The call with each ragged dim or size that is equal for all sequences made regular, if it has one
// and returns no view. What the op writes to stays as it is.
std::optional<Call> with_equal_lengths_regular(Call call);

// Leaves the call to the loop over the sequences, unless `holds`.
void needs(bool holds, const Call& call);

} // namespace jagged
