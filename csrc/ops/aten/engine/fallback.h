// The safety net: an op that no rule serves runs on each sequence, and warns.
//
// Nothing is declared about such an op. If an operand shows its batch, the op may work across it,
// so its facts are found by a trial on one short sequence. Otherwise each_alone.h serves.
// The op runs on that sequence alone, and on a batch of three that has it at both ends. If both
// ends equal the lone result, the op treats each sequence independently. The trial also shows where
// each result has its batch dim, and which dense operands hold a row for each sequence.
#pragma once

#include "ops/aten/engine/call.h"

namespace jagged {

// Whether the op neither writes nor returns a view.
bool may_fall_back(const c10::FunctionSchema& schema);

// `refusal` is why a rule did not serve the call, if the op has one. That error is raised if the op
// cannot run on each sequence either.
Results fall_back(Call& call, const std::optional<std::string>& refusal);

} // namespace jagged
