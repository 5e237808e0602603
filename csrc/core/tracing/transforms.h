// The tensors of torch.func. A jagged tensor is never wrapped by a transform: its values are.
//
// A wrapper has no memory of its own. That of grad or jvp has the autograd history and the tangent
// of its level, and holds the tensor of the level below. That of vmap has no history at all.
#pragma once

#include "core/torch.h"

namespace jagged {

// Whether a front end has told the transforms how to wrap and unwrap a jagged tensor's values.
extern std::atomic<bool> serves_transforms;

inline bool is_in_transform() {
  return c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::FuncTorchDynamicLayerFrontMode);
}

inline bool is_mapped(const Tensor& x) {
  return x.key_set().has_any(
      c10::DispatchKeySet({c10::DispatchKey::Batched, c10::DispatchKey::FuncTorchBatched}));
}

inline bool is_wrapper(const Tensor& x) {
  return is_mapped(x) || x.key_set().has(c10::DispatchKey::FuncTorchGradWrapper);
}

// The tensor beneath all wrappers.
const Tensor& innermost(const Tensor& x);
// The tensor beneath the wrappers of grad and jvp, which mean nothing for integers.
const Tensor& without_derivatives(const Tensor& x);
// The same for offsets or lengths. It raises if they differ along a mapped dim.
const Tensor& layout_vector(const Tensor& vector);
// The tensor beneath the wrapper of a transform that has returned.
Tensor without_dead_wrapper(const Tensor& x);

// Null if it has none, as a sparse tensor has.
inline const c10::Storage& storage_beneath(const Tensor& x) {
  return (is_wrapper(x) ? innermost(x) : x).unsafeGetTensorImpl()->unsafe_storage();
}

inline bool shares_memory(const Tensor& a, const Tensor& b) {
  return storage_beneath(a) && storage_beneath(a).is_alias_of(storage_beneath(b));
}

// An alias without the history and the tangent of the outermost level.
inline Tensor without_history(const Tensor& x) {
  return is_mapped(x) ? x : x.tensor_data();
}

// Whether anything but the reverse mode of the innermost active level differentiates the tensor.
bool has_other_derivative(const Tensor& x);

} // namespace jagged
