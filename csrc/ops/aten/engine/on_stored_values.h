// A short way for operands that hide their batch, which spares them the aligning.
#pragma once

#include "ops/aten/engine/rule.h"

namespace jagged {

// An op whose operands the engine aligns treats the rows alike, unless it names or reaches a ragged
// dim. So if its jagged operands are stored alike, this gives the dense op on their values.
// Otherwise it gives nothing, and the call is unchanged.
std::optional<Results> run_on_stored_values(Call& call, const Facts& facts);

} // namespace jagged
