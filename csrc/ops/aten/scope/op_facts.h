// What a scope must know of an op, whether or not its operands are jagged.
#pragma once

#include "ops/aten/engine/call.h"

#include <bitset>

namespace jagged {

// How a random op gives each sequence its own numbers; see draws.h.
enum class Drawing : uint8_t {
  None,
  Sized,      // noise of the size that it is given
  Like,       // noise in the shape of its first argument
  Dropout,    // its first argument times such noise
  Decomposed, // through other random ops
  Sample,     // numbers that depend on the elements of its operands
};

// Where a dim of an operand goes in a result of another order of dims.
using Reordering = int64_t (*)(Call&, int64_t dim, int64_t rank);

struct OpFacts {
  using Arguments = std::bitset<64>;
  Arguments written;
  Arguments templates; // read for their shape, dtype or device alone
  Drawing drawing = Drawing::None;
  Reordering reordering = nullptr;
  bool adds_dims_in_front = false;
  bool gives_states = false;      // its later results have the batch in dim 1
  bool has_statistics = false;    // running ones, whose update its schema does not declare
  bool changes_shape = false;     // in place
  bool precedes_set_data = false; // `x.data = y`, which is no op itself
  bool is_collective = false;
  bool is_like_rule = false; // one of ours that takes jagged tensors and ragged sizes as they are
};

OpFacts facts_of(const c10::OperatorHandle& op);

} // namespace jagged
