#pragma once

#include "ops/aten/engine/call.h"

namespace jagged {

using Tensors = std::vector<Tensor>;
using Mapped = std::function<Tensors(const Tensors&)>;
// torch.vmap over dim 0 of the tensors, which only a front end can call. Nothing if it fails.
using Vmap = c10::function_ref<std::optional<Tensors>(const Mapped&, const Tensors&)>;

// An op on tensors with no ragged dim, by the batching rule that torch.vmap has for it. Gives
// nothing if the call is of another kind, or if that fails.
std::optional<Results> run_mapped(const Call& call, Vmap vmap);

} // namespace jagged
