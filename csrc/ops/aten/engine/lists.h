// Ops on lists of lists. A rule sees one only if its facts say that it takes any structure.
//
// An op that leaves the outer level alone runs on the inner lists; see level.h. Any other needs an
// `on_lists` among its facts. Without that, it has a meaning only if the lists make a box.
#pragma once

#include "ops/aten/engine/level.h"
#include "ops/aten/engine/rule.h"

namespace jagged {

bool has_lists(const Call& call);
Results run_on_lists(Call& call, const Facts& facts, RuleFunction function);

// The outermost level among the call's tensors.
Level level_of(const Call& call);
// The op, with the level's rows as its batch.
Results on_rows(Call& call, Level level, const Facts& facts = {});

// Replaces each list of lists by a box, or raises. as_boxes() then runs the op.
void make_boxes(Call& call);
Results as_boxes(Call& call);

// Where a view op has had to copy, its results pass their writes on to the call's first argument.
Results as_views(Results results, const Call& call);

} // namespace jagged
