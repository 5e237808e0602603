// Follows a flattened batch through dense ops, so that it is not regrouped as if its sequences had
// equal lengths.
#pragma once

#include "core/tensor/marks.h"
#include "ops/aten/engine/call.h"

namespace jagged {

// For a dense tensor that holds all the elements of x in order. Nothing if the lengths are equal.
std::optional<Flattened> flattened_from(const Tensor& x, const Tensor& dense);
std::optional<Flattened> flattened_from(const RaggednessPtr& rows, const Tensor& dense);

// For the result of an op on a flattened `operand`.
std::optional<Flattened> flattened_after(Call& call, const Tensor& operand, const Flattened& before,
                                         const Tensor& result);

// If the call is a reshape that names the batch size where the rows of its first argument begin,
// this gives each sequence its own rows, or raises. Otherwise it gives nothing.
std::optional<Tensor> regroup(Call& call, const Flattened& flattened);

} // namespace jagged
