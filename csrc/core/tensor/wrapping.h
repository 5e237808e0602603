// How torch.func's transforms take a jagged tensor in and give it back: they wrap its values.
#pragma once

#include "core/tensor/wrap.h"

namespace jagged {

using OnValues = std::function<Tensor(const Tensor& values)>;
using OnDim = std::function<Tensor(const Tensor& values, int64_t dim)>;

// x with its stored values in a wrapper, or out of one.
Tensor with_wrapped_values(const Tensor& x, const OnValues& change);
// For vmap: `map` hides a dim of the values, and `unmap` shows it again at the dim that it is
// given.
Tensor with_dim_mapped(const Tensor& x, int64_t dim, const OnDim& map);
Tensor with_dim_unmapped(const Tensor& x, int64_t dim, const OnDim& unmap);

} // namespace jagged
