// Small pieces that several derivatives share.
#pragma once

#include "core/raggedness.h"

namespace jagged {

inline RaggednessPtr raggedness_over(const Tensor& offsets, const Tensor& values) {
  return Raggedness::from_offsets(cast(offsets, at::kLong), values.sym_size(0));
}

// Each row's predecessor in its sequence, and `fill` for the first.
inline Tensor previous_rows(const Tensor& values, const Tensor& offsets, const at::Scalar& fill) {
  const Tensor first = raggedness_over(offsets, values)->positions() == 0;
  return values.roll(1, 0).masked_fill(as_column(first, values.dim()), fill);
}

} // namespace jagged
