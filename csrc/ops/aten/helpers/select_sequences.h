// Picking sequences out of a batch.
#pragma once

#include "ops/aten/engine/rule.h"

namespace jagged {

// Views of one sequence, or of all. They are dense, except for a list of lists.
Tensor sequence_at(const Tensor& x, const SymInt& index);
std::vector<Tensor> sequences_of(const Tensor& x);

// Sequences `begin` to `end`, a view. Both are within the batch.
Tensor slice_sequences(const Tensor& x, const SymInt& begin, const SymInt& end);

// A copy of the sequences that a vector names. Negative numbers count from the end.
Tensor take_sequences(const Tensor& x, const Tensor& index);

// `index` as int64, checked to lie in [0, sizes). With `from_end`, negative numbers count from the
// end, and are converted.
Tensor checked_index(std::string_view op, const char* what, const Tensor& index,
                     const Tensor& sizes, bool from_end);

} // namespace jagged
