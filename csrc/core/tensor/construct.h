// Making jagged tensors from what users hand in. Everything is validated.
#pragma once

#include "core/tensor/wrap.h"

namespace jagged {

// A jagged view of `values`. The offsets divide dim `dim` - 1 of the values into sequences. If
// `lengths` is given, the view has holes. Jagged values give a list of lists.
Tensor from_values(const Tensor& values, const Tensor& offsets, const OptionalTensor& lengths,
                   int64_t dim, std::optional<SymInt> min_length, std::optional<SymInt> max_length);

// A view of rows starts[i] to starts[i] + lengths[i] of each padded[i], which may also be jagged.
Tensor from_windows(const Tensor& padded, const Tensor& starts, const Tensor& lengths);
// from_windows(), with the same start for every sequence.
Tensor from_start(const Tensor& padded, int64_t start, const Tensor& lengths);

// A copy of the sequences, which may differ in any dims. Jagged ones give a list of lists.
Tensor from_sequences(at::TensorList sequences, std::optional<at::ScalarType> dtype,
                      std::optional<at::Device> device);

// A copy that is ragged in these dims of the sequences, and in any other in which they differ. With
// no such dim it is dense. The sequences must agree in dtype, device and number of dims.
Tensor join_sequences(std::string_view op, at::TensorList sequences, at::IntArrayRef ragged_dims);

// `values`, not copied, with the structure that `tensors` define; see Structure::tensors.
Tensor from_parts(const Tensor& values, at::TensorList tensors, const Form& form);

// The size of the batch that the first ragged size among these belongs to.
SymInt batch_size_in(std::string_view op, SymIntArrayRef sizes,
                     const RaggednessPtr& candidate = nullptr);

// What parse_shape() makes of a shape such as (B, j, D): a structure without holes, and the shape
// of the values.
struct Shape {
  Structure structure;
  SymShape values;
};
Shape parse_shape(std::string_view op, SymIntArrayRef sizes, BatchPosition position,
                  const RaggednessPtr& candidate = nullptr);

// parse_shape() for the sizes and strides of an existing tensor, which may have holes. It
// overwrites `strides` with the strides of the values.
Shape parse_strided_shape(std::string_view op, SymIntArrayRef sizes, std::vector<SymInt>& strides,
                          const Structure& like);

} // namespace jagged
