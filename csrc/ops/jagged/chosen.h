// Where a mask is true.
#pragma once

#include "core/op_handle.h"

namespace jagged {

// The rows that a vector of bools chooses, in order, and the offsets of each sequence among them.
std::tuple<Tensor, Tensor> chosen_rows(const Tensor& mask, const Tensor& offsets);

struct Definition;
std::vector<Definition> chosen_primitives();

} // namespace jagged
