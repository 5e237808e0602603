// What we know of a tensor beyond its layout, and must not lose when dense ops get it.
//
// A marked dense tensor carries the rules' dispatch key, so every op on it comes to
// ops/aten/engine/marked.h. In all else it is the plain tensor that it was.
#pragma once

#include "core/tensor/tensor_impl.h"

namespace jagged {

// A dim in which the rows of all sequences lie end to end, as after x.view(-1, D).
struct Flattened {
  RaggednessPtr rows; // packed
  int64_t dim = 0;
  SymInt repeats = 1;   // how often the rows follow one another in that dim, as after a transpose
  bool is_exact = true; // or else it may be another dim of that size, or have lost the rows' bounds
  bool is_partial = false; // as after a slice of the rows, until they are joined again
};

struct Marks {
  OriginPtr origin; // of a dense tensor; a jagged one holds its own
  std::optional<Flattened> flattened;
  // It holds integers that were multiplied by a ragged size, as in arange(batch) * j.
  bool is_scaled = false;

  bool empty() const { return !origin && !flattened && !is_scaled; }
};

// Null for a tensor with none.
const Marks* marks_of(const Tensor& x);
// Nobody else may hold the tensor yet.
void set_marks(const Tensor& x, Marks marks);
// A view of all of a dense tensor, without marks.
Tensor unmarked_alias(const Tensor& x);

// The origin of a jagged or a dense tensor, or null.
const OriginPtr& origin_of(const Tensor& x);
void set_origin(const Tensor& x, OriginPtr origin);

} // namespace jagged
