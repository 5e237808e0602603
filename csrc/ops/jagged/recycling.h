// Memory for the large, short-lived results of linear layers, attention and pointwise ops.
//
// glibc hands such blocks back to the system between two layers, so each layer's first write to
// each page would fault. A few freed blocks are therefore kept, and used again.
#pragma once

#include "core/op_handle.h"

namespace jagged {

constexpr size_t kLeastRecycledBytes = size_t{1} << 20;

// Fresh memory that asks for huge pages, whose first touch and whose streaming both cost less.
c10::DataPtr with_huge_pages(size_t bytes);

// Whether the tensor is only what its memory holds, and nothing watches the ops on it. Only then
// may other code take the place of an op.
bool is_plain_on_cpu(const Tensor& x);

// An uninitialised, contiguous tensor with the dtype and device of `like`. Only the CPU recycles.
Tensor new_recycled(const Tensor& like, SymIntArrayRef shape);

} // namespace jagged
