// Ops on marked tensors, and the rules' results that need a mark; see core/tensor/marks.h.
#pragma once

#include "ops/aten/engine/rule.h"

namespace jagged {

// Whether an argument is marked, or is a copy that stands for a view.
bool has_marked_argument(const c10::OperatorHandle& op, const torch::jit::Stack& stack);

// Brings copies up to date, runs the op by `next` on operands without marks, passes on its writes,
// and marks its results.
Results run_marked(Call& call, c10::function_ref<Results(Call&)> next);

// For the results of a view op on a jagged tensor. The dense ones may be copies, or flattened.
Results with_marks(Results results, const Call& call, const Facts& facts);

// For the results of a view op, or of an op on a list. Each read-only copy then follows its
// original.
void link_to_originals(const Results& results, const Call& call);

// x.flatten(0, 1) of a list of lists is a flattened batch too, and so is what it is pooled to.
Results with_marks_of_rows(Results results, Call& call);

} // namespace jagged
