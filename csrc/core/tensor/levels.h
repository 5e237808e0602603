// Between a ragged dim and the batch that its rows make, as x.flatten(0, 1) and its reverse do.
// Here the dim stays, with size 1, so that no other dim moves. Every batch dim is first.
#pragma once

#include "core/tensor/wrap.h"

namespace jagged {

inline bool has_levels(const Tensor& x) {
  return is_jagged(x) && structure_of(x).has_levels();
}

// A tensor with an item in dim 0 for each row along `dim`. It is dense if x has no other ragged
// dim. It is a view if `dim` is the first in storage, and x is not a single dim with holes.
Tensor rows_as_batch(const Tensor& x, int64_t dim);

// The reverse, as a view, or for a result that nobody else holds.
Tensor batch_as_rows(const Tensor& rows, const Axis& level);
Tensor new_batch_as_rows(const Tensor& rows, const Axis& level);

// A list of lists as a box. It raises unless the lists of each sequence have one length.
Tensor as_box(std::string_view op, const Tensor& x);

// The first of these sizes that is an outer level of a later one.
std::optional<Axis> outer_level_in(SymIntArrayRef sizes);

} // namespace jagged
