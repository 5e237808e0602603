// Running an op along one dim of a jagged tensor.
#pragma once

#include "ops/aten/engine/rule.h"

namespace jagged {

// A tensor as primitives want it for work along a ragged dim: rows first, divided into segments.
// A segment is a sequence or, with several ragged dims, one line of a sequence's box.
class Along {
 public:
  Along(const Jagged& x, int64_t dim);
  Along(const Tensor& x, int64_t dim) : Along(unwrap(x), dim) {}

  // (rows, the regular dims in order)
  const Tensor& rows() const { return rows_; }
  const Raggedness& segments() const { return *segments_; }
  const Tensor& offsets() const { return segments_->offsets(); }
  const Structure& structure() const { return structure_; }
  // The lengths along the dim, one for each sequence.
  const RaggednessPtr& lengths() const { return structure_.along(dim_); }
  Tensor per_segment(const Tensor& per_sequence) const;
  // Raises if a sequence is shorter than `length` along the dim. A primitive's own check of its
  // segments is not enough: a sequence whose box has no lines has no segments.
  void require_at_least(std::string_view op, const SymInt& length) const;

  // Raises unless the other's ragged dims, but for this one, have the same lengths and order.
  void require_same_segments(std::string_view op, const Along& other) const;

  // The same dim with other lengths, and no rows yet.
  Along resized(const RaggednessPtr& lengths) const;

  // These turn a primitive's result into the op's. wrap() takes one row for each input row,
  // wrap_fixed() takes (segments, k, ...), and wrap_reduced() takes one row for each segment.
  Tensor wrap(const Tensor& rows) const;
  Tensor wrap_fixed(const Tensor& per_segment) const;
  Tensor wrap_reduced(const Tensor& per_segment, bool keepdim) const;

 private:
  Along(Structure structure, int64_t dim);

  Structure structure_;
  int64_t dim_;
  RaggednessPtr segments_;
  Tensor rows_;
};

// Both give rows[start of segment + positions]. In gather_rows(), `positions` has a row for each of
// the rows. In gather_segments(), it has one for each segment.
Tensor gather_rows(const Tensor& rows, const Raggedness& segments, const Tensor& positions);
Tensor gather_segments(const Tensor& rows, const Raggedness& segments, const Tensor& positions);

// Runs the op on the values, with its "dim" argument renumbered for them. If a result has fewer
// dims than x, `dims` are taken to be the ones that were dropped.
Results on_regular_dims(Call& call, const Jagged& x, at::IntArrayRef dims);

// The op on the values of its one jagged argument, whose last `trailing` dims must be regular. Its
// batch dim may be anywhere before those.
Results on_values(Call& call, int64_t trailing = 0);

// A rule for an op with a "dim" argument. It calls the handler for the kind of dim that the
// argument names, and refuses the call if that handler is null.
using DimHandler = Results (*)(Call&, const Tensor& x, int64_t dim);
Results dispatch_dim(Call& call, DimHandler batch, DimHandler ragged, DimHandler regular);
Results regular_dim(Call& call, const Tensor& x, int64_t dim);

template <DimHandler kRagged, DimHandler kBatch = nullptr, DimHandler kRegular = regular_dim>
Results by_dim(Call& call) {
  return dispatch_dim(call, kBatch, kRagged, kRegular);
}

} // namespace jagged
