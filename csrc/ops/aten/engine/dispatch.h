#pragma once

#include "ops/aten/engine/call.h"

namespace jagged {

// For a rule of the family kInScope: runs the rule that the op has outside a scope.
Results run_usual_rule(Call& call);

} // namespace jagged
