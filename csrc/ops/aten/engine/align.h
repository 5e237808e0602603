// Most rules know only tensors whose batch dim is first. This brings operands to that form, and
// puts the batch dim of each result where dense code would have it.
#pragma once

#include "core/tensor/hiding.h"
#include "ops/aten/engine/call.h"

namespace jagged {

// A view of a jagged tensor with its batch dim in front, whether that dim was shown or hidden. For
// a uniform tensor the view is dense.
Tensor batch_first(const Tensor& x);
// The reverse of batch_first(), for a jagged or a dense tensor. Hiding the batch dim of a dense
// tensor makes it uniform, unless the batch has only one sequence and is in no scope.
Tensor with_batch_at(const Tensor& batch_first, BatchPosition position);

// A copy of a batch of one sequence, with that sequence `count` times.
Tensor repeated_sequence(const Tensor& x, const SymInt& count);

// Operands that broadcast against each other, and where their batch dim is among the `rank` dims
// that they make together.
class Alignment {
 public:
  Alignment(std::string_view op, int64_t rank, BatchPosition position, SymInt batch)
      : op_(op), rank_(rank), position_(position), batch_(std::move(batch)) {}
  // At least one operand is jagged. If no jagged operand shows a batch dim, a dim of a dense
  // operand may be taken as the batch, except for its last `fixed` dims. That is dim 0 or, for an
  // op that `compares`, dim 1 after a ragged one.
  Alignment(std::string_view op, at::TensorList operands, int64_t fixed = 0, bool compares = false);

  int64_t rank() const { return rank_; }
  BatchPosition position() const { return position_; }
  const SymInt& batch() const { return batch_; }

  // The operand with its batch dim first. A dense one with too few dims to include the batch dim is
  // returned unchanged.
  Tensor operand(const Tensor& tensor) const;

 private:
  void guess(at::TensorList operands, int64_t fixed, bool compares);
  Tensor own_slices(const Tensor& batched, const Tensor& shown) const;

  std::string_view op_;
  int64_t rank_ = 0;
  BatchPosition position_ = BatchPosition::hidden();
  SymInt batch_;
};

// Reads dim 0 of `result` as the batch, if the result's batch dim is hidden, and its dim 0 came
// from a dense operand and has the batch's size.
Tensor as_batch_if_it_fits(std::string_view op, const Tensor& result, at::TensorList operands);

} // namespace jagged
