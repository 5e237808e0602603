// These must come before the older vmap's header, which has functions of the same names.
#include <ATen/functorch/PlumbingHelper.h>
#include <ATen/functorch/TensorWrapper.h>

// The rest.
#include "core/tracing/transforms.h"

#include <ATen/LegacyBatchedTensorImpl.h>

namespace jagged {
namespace {

namespace functorch = at::functorch;

const Tensor& inside(const Tensor& wrapper) {
  if (const auto* own = functorch::maybeGetTensorWrapper(wrapper)) {
    return own->value();
  }
  const auto* own = functorch::maybeGetBatchedImpl(wrapper);
  return own != nullptr ? own->value() : at::unsafeGetBatchedImpl(wrapper)->value();
}

} // namespace

std::atomic<bool> serves_transforms = false;

const Tensor& innermost(const Tensor& x) {
  const Tensor* own = &x;
  while (is_wrapper(*own)) {
    own = &inside(*own);
  }
  return *own;
}

const Tensor& without_derivatives(const Tensor& x) {
  const Tensor* own = &x;
  while (is_wrapper(*own) && !is_mapped(*own)) {
    own = &inside(*own);
  }
  return *own;
}

Tensor without_dead_wrapper(const Tensor& x) {
  return functorch::unwrapIfDead(x);
}

const Tensor& layout_vector(const Tensor& vector) {
  const Tensor& own = without_derivatives(vector);
  TORCH_CHECK_NOT_IMPLEMENTED(!is_mapped(own),
                              "vmap: the lengths of a jagged tensor must be the same for every "
                              "item of the mapped dim, but these depend on a mapped tensor");
  return own;
}

bool has_other_derivative(const Tensor& x) {
  const auto layer = functorch::maybeCurrentDynamicLayer();
  for (const Tensor* level = &x;; level = &inside(*level)) {
    const auto* wrapper = functorch::maybeGetTensorWrapper(*level);
    const bool is_top =
        level == &x &&
        (wrapper != nullptr ? layer && wrapper->level() == layer->layerId() : !layer);
    if (level->_fw_grad(0).defined() ||
        (!is_top && level->requires_grad() && at::GradMode::is_enabled())) {
      return true;
    }
    if (!is_wrapper(*level)) {
      return false;
    }
  }
}

} // namespace jagged
