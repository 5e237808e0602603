#pragma once

#include "core/layout/batch_position.h"
#include "core/layout/ragged_matrix.h"

namespace jagged {

// How the dims of a jagged tensor map to its values. All dims here are stored dims, which count the
// batch as 0, and stored dim d is dim d - 1 of the values.
//
// With two ragged dims, `dim` holds all the cells and `minor_dim` has size 1 in the values.
struct Structure {
  RaggednessPtr raggedness; // divides the values along `dim`
  int64_t dim = 1;
  RaggedMatrixPtr matrix;
  int64_t minor_dim = 0;
  BatchPosition batch;

  static Structure of_matrix(const RaggedMatrixPtr& matrix, int64_t major_dim, int64_t minor_dim) {
    return {matrix->cells(), major_dim, matrix, minor_dim};
  }

  bool is_ragged(int64_t d) const { return d == dim || (matrix && d == minor_dim); }

  // In ascending order.
  Dims ragged_dims() const {
    return matrix ? Dims{std::min(dim, minor_dim), std::max(dim, minor_dim)} : Dims{dim};
  }

  // Whether the last `count` of the `rank` shown dims are all regular: neither ragged nor the
  // batch.
  bool ends_in_regular(int64_t count, int64_t rank) const {
    for (int64_t d = rank - count; d < rank; ++d) {
      if (d < 0 || batch.is_at(d) || is_ragged(batch.stored_dim(d))) {
        return false;
      }
    }
    return true;
  }

  // The lengths along a ragged dim.
  const RaggednessPtr& along(int64_t d) const {
    return !matrix ? raggedness : d == dim ? matrix->major() : matrix->minor();
  }

  Structure with(RaggednessPtr other) const { return {std::move(other), dim, nullptr, 0, batch}; }

  Structure packed() const { return raggedness->has_holes() ? with(raggedness->packed()) : *this; }

  // After the dims have moved: new_dim(d) is where dim d went.
  template <class F>
  Structure moved(const F& new_dim) const {
    return {raggedness, new_dim(dim), matrix, matrix ? new_dim(minor_dim) : 0, batch};
  }

  Structure after_insert(int64_t at, int64_t count = 1) const {
    return moved([&](int64_t d) { return d >= at ? d + count : d; });
  }

  Structure after_remove(at::IntArrayRef dims) const {
    return moved([&](int64_t d) {
      return d - std::ranges::count_if(dims, [&](int64_t gone) { return gone < d; });
    });
  }

  // The same structure, with the raggedness r of each ragged dim replaced by change(r).
  template <class F>
  Structure map(const F& change) const {
    if (!matrix) {
      return with(change(raggedness));
    }
    Structure result = of_matrix(RaggedMatrix::of(change(matrix->major()), change(matrix->minor())),
                                 dim, minor_dim);
    result.batch = batch;
    return result;
  }

  // The tensors that define it: the offsets come first. They are followed by the lengths if there
  // are holes, or by the minor dim's offsets if there are two ragged dims. A slice then repeats its
  // offsets.
  std::vector<Tensor> tensors() const;
  // The same structure, rebuilt from new offsets and lengths, for values that have `rows` rows.
  Structure rebuilt(at::TensorList tensors, const SymInt& rows) const;
};

} // namespace jagged
