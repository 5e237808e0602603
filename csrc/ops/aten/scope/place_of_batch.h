// Follows the batch of one from op to op, so that a result can show the real batch in its place.
#pragma once

#include "ops/aten/scope/op_facts.h"

namespace jagged {

// The operand that the results follow, and the dim of its batch of one, if that is known.
struct Lead {
  Tensor operand;
  std::optional<int64_t> place;

  // An operand with a place goes before one without, and then one with more dims.
  void consider(const Scope& scope, const Tensor& x) {
    const std::optional<int64_t> own = scope.followed_place(x);
    if (!operand.defined() ||
        std::pair(own.has_value(), x.dim()) > std::pair(place.has_value(), operand.dim())) {
      *this = {x, own};
    }
  }
};

void follow_batch(Scope& scope, Call& call, const OpFacts& facts, const Lead& lead,
                  const Results& results);

} // namespace jagged
