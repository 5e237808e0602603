// An op whose jagged operands all hide their batch, run on each sequence as it was written.
//
// Such an op cannot mix the sequences, so nothing has to be found out about it. In a scope, it may
// also write, return a view or return a number, and the scope splits where the sequences disagree:
// in failing, in such a number, or in how many tensors they give, of what rank and dtype.
#pragma once

#include "ops/aten/engine/call.h"

namespace jagged {

// `adjust` may change the dense call for sequence i.
Results each_alone(const Call& call, const std::function<void(Call&, int64_t i)>& adjust = {});

// each_alone() as a fallback, which warns.
Results run_each_alone(const Call& call, bool has_rule);

// Tells the user that the op runs on each sequence, and in what `manner`.
void warn_of_loop(const Call& call, bool has_rule, std::string_view manner = "");

} // namespace jagged
