// Ops on the matrices of pairs, which lie one after another, row by row.
#pragma once

#include "core/op_handle.h"

namespace jagged {

// Up to this many points on both sides, torch's cdist takes differences in place of a product.
constexpr int64_t kFewPoints = 25;

namespace prim {

// Like pair_matmul, but it gives Euclidean distances.
inline constinit const Primitive<Tensor(In a, In b, In a_offsets, In b_offsets, SymInt cells)>
    pair_distances{"_pair_distances"};

} // namespace prim

struct Definition;
std::vector<Definition> pairs_primitives();

} // namespace jagged
