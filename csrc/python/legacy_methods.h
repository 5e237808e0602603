// Three of torch's built-in methods take a tensor's highest dispatch key for its device, and have
// no hook: new, new_tensor, and isinstance with a type such as torch.FloatTensor. A fourth,
// untyped_storage, lets pickle, deepcopy and torch.compile get at a tensor's memory without an op.
#pragma once

#include "core/torch.h"

namespace jagged {

// From now on, the three get a marked tensor without its marks, and the fourth first shows it to
// `before_storage`. Other tensors see no change.
void unmark_for_legacy_methods(void (*before_storage)(const Tensor&));

} // namespace jagged
