#pragma once

#include "ops/aten/scope/op_facts.h"

namespace jagged {

// Follows the batch of one from `operand` into the results of a call, so that a result of
// `batched` can show the real batch there. It only chooses among dims of size 1.
void follow_batch(Scope& scope, Call& call, const OpFacts& facts, const Tensor& operand,
                  const Results& results);

} // namespace jagged
