#include "core/tensor/wrapping.h"

#include "core/layout/ragged_size.h"

namespace jagged {
namespace {

// A transform's argument or result cannot wait for the meaning of its dims.
Tensor settled(const Tensor& given) {
  Tensor x = current(given);
  if (is_jagged(x) && impl_of(x).guess()) {
    impl_of(x).guess()->settle();
  }
  return x;
}

} // namespace

Tensor with_wrapped_values(const Tensor& given, const OnValues& change) {
  const Tensor x = settled(given);
  if (!is_jagged(x)) {
    return change(x);
  }
  const Jagged own = unwrap_view(x);
  const Tensor values = change(own.values);
  return values.is_same(own.values) ? x : wrap({values, own.structure});
}

Tensor with_dim_mapped(const Tensor& given, int64_t dim, const OnDim& map) {
  const Tensor x = settled(given);
  if (!is_jagged(x)) {
    return map(x, dim);
  }
  TORCH_CHECK_NOT_IMPLEMENTED(
      !is_ragged(x.sym_size(dim)) && !position_of(x).is_at(at::maybe_wrap_dim(dim, x.dim())),
      "vmap: expected a regular dim here, but got dim ", dim, " of shape ", x.sym_sizes());
  const Jagged own = unwrap_view(x.movedim(dim, -1));
  return wrap({map(own.values, own.values.dim() - 1), own.structure});
}

Tensor with_dim_unmapped(const Tensor& given, int64_t dim, const OnDim& unmap) {
  const Tensor x = settled(given);
  if (!is_jagged(x)) {
    return unmap(x, dim);
  }
  const Jagged own = unwrap_view(x);
  return wrap({unmap(own.values, own.values.dim()), own.structure}).movedim(-1, dim);
}

} // namespace jagged
