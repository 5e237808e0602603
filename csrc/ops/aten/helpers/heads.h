#pragma once

#include "ops/aten/engine/rule.h"

namespace jagged {

// Primitives take one head dim, but a batch of matrices, (batch, ..., rows, columns), may have
// several dims in the middle. This broadcasts those dims among the operands, and folds them into
// one.
class Heads {
 public:
  Heads(std::string_view op, at::TensorList operands);

  int64_t rank() const { return std::ssize(shape_) + 3; }
  const SymInt& batch() const { return batch_; }
  // A dense operand with leading dims of size 1 added.
  Tensor with_rank(const Tensor& operand) const;

  // (rows, heads, columns), from an operand whose matrices have ragged rows.
  Tensor rows(const Jagged& x) const { return fold(x.rows(), 1); }
  // (batch, heads, rows, columns), from a dense operand.
  Tensor matrices(const Tensor& dense) const { return fold(with_rank(dense), 1); }
  // (heads, cells), from an operand whose matrices are ragged both ways.
  Tensor cells(const Jagged& x) const { return fold(x.values.flatten(-2), 0); }

  // These unfold the head dim of a result again.
  Tensor unfold(const Tensor& folded, int64_t dim) const;
  Tensor wrap_rows(const Tensor& rows, const RaggednessPtr& raggedness) const;
  Tensor wrap_cells(const Tensor& cells, const BoxPtr& pairs) const;

 private:
  Tensor fold(const Tensor& tensor, int64_t dim) const;

  SymShape shape_;
  SymInt batch_;
};

} // namespace jagged
