// Three of torch's built-in methods take a tensor's highest dispatch key for its device, and have
// no hook: new, new_tensor, and isinstance with a type such as torch.FloatTensor. Others get at a
// tensor's memory without an op: untyped_storage, for pickle, deepcopy and torch.compile, and
// data_ptr, apply_, map_, map2_, numpy and DLPack.
#pragma once

#include "core/torch.h"

namespace jagged {

// From now on, the three get a marked tensor without its marks, and the others first show it to
// `before_memory`. Neither NumPy nor DLPack could pass on a write to a copy that stands for a view,
// so the first gets a read-only array and the second is refused. Other tensors see no change.
void unmark_for_legacy_methods(void (*before_memory)(const Tensor&));

} // namespace jagged
