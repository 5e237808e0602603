#pragma once

#include "core/tensor/levels.h"

namespace jagged {

// A ragged dim that an op leaves alone. The op can then run with that dim's rows as its batch, and
// size 1 in the dim. The operands broadcast against each other, to `rank` dims.
class Level {
 public:
  Level(std::string_view op, Axis axis, int64_t rank);
  // The first ragged dim of any operand, if it is not among the last `count` dims.
  static std::optional<Level> before_last(std::string_view op, at::TensorList operands,
                                          int64_t count);

  const Axis& axis() const { return axis_; }
  int64_t dim() const { return axis_.dim; }
  int64_t rank() const { return rank_; }
  const RaggednessPtr& lengths() const { return axis_.lengths; }

  // Whether lengths in these groups belong to its rows, or to lists within those.
  bool holds(RaggednessPtr groups) const;
  // What is the same for all the rows of a sequence is repeated for each.
  Tensor operand(const Tensor& x) const;
  SymInt size(const SymInt& size);
  SymShape sizes(SymIntArrayRef sizes);

  Tensor result(const Tensor& rows) const { return new_batch_as_rows(rows, axis_); }

 private:
  Tensor dense_operand(const Tensor& x) const;
  Tensor repeated(const Tensor& x) const;

  std::string_view op_;
  Axis axis_;
  int64_t rank_;
  std::vector<RaggednessPtr> held_; // see holder_of
};

} // namespace jagged
