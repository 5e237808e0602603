// Searches over pairs of rows that never hold all the pairs. docs/search.md says what they give.
#pragma once

#include "core/op_handle.h"

namespace jagged {
namespace prim {

inline constinit const Primitive<Two(In query, In points, In query_offsets, In point_offsets,
                                     int64_t k, std::optional<double> radius)>
    nearest{"nearest"};
inline constinit const Primitive<Tensor(In points, In offsets, In pick_offsets, SymInt picks)>
    farthest{"farthest"};
inline constinit const Primitive<Tensor(In queries, In documents, In query_offsets,
                                        In document_offsets)>
    maxsim{"maxsim"};

} // namespace prim

struct Definition;
std::vector<Definition> nearest_primitives();
std::vector<Definition> farthest_primitives();
std::vector<Definition> maxsim_primitives();

} // namespace jagged
