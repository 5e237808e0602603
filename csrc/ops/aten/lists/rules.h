// What ops do to the batch or the outer level of a list of lists. Each is the `on_lists` of some
// rules; see engine/lists.h.
#pragma once

#include "ops/aten/engine/rule.h"

namespace jagged::lists {

using Rule = Results(Call& call, RuleFunction usual);

// For an op that only picks, repeats or reorders what lies along its dim.
Rule pick;
Rule join, reduce, index, masked_select, nonzero, permute, to_padded;
Rule batch_norm, classification, repeat, searchsorted;
// For an op that treats its last `count` dims alone.
Results on_last(Call& call, int64_t count);

// reshape, view and flatten, if they make or undo a level.
using Reshape = Tensor (*)(const Tensor&, SymIntArrayRef, bool must_view);
std::optional<Tensor> reshaped(const Tensor& self, SymIntArrayRef sizes, bool must_view,
                               Reshape reshape);
std::optional<Tensor> flattened(const Tensor& self, int64_t first, int64_t last);

} // namespace jagged::lists
