// Working with sizes and tensors that may be symbolic, under torch.compile or torch.export.
#pragma once

#include "core/tracing/transforms.h"

namespace jagged {

// Whether the tensor's data is out of reach: it is fake, functional or on the meta device.
inline bool is_opaque(const Tensor& tensor) {
  constexpr c10::DispatchKeySet kWrappers(
      {c10::DispatchKey::Python, c10::DispatchKey::Functionalize});
  return tensor.key_set().has_any(kWrappers) || tensor.is_meta();
}

// Whether a equals b. It is false if that depends on data that a tracer does not have.
inline bool known_equal(const SymInt& a, const SymInt& b) {
  return TORCH_GUARD_OR_FALSE(a.sym_eq(b));
}

// Whether the condition holds. If that depends on data, it is taken as true, and the graph asserts
// it at run time.
inline bool expect(const c10::SymBool& condition) {
  return condition.expect_true(__FILE__, __LINE__);
}

// The value of a one-element tensor that holds a count.
SymInt read_count(const Tensor& tensor);

inline SymInt product(SymIntArrayRef sizes) {
  SymInt result = 1;
  for (const SymInt& size : sizes) {
    result *= size;
  }
  return result;
}

inline SymShape concat(SymIntArrayRef front, SymIntArrayRef back) {
  SymShape shape(front.begin(), front.end());
  shape.append(back.begin(), back.end());
  return shape;
}

// (n,) as (n, 1, ..., 1), to broadcast along the first of `rank` dims.
inline Tensor as_column(const Tensor& vector, int64_t rank) {
  SymShape shape(rank, SymInt(1));
  shape[0] = vector.sym_size(0);
  return vector.view_symint(shape);
}

// These two skip the op, and its autograd node, when there is nothing to do.
inline Tensor move_dim(const Tensor& tensor, int64_t from, int64_t to) {
  return from == to                 ? tensor
         : std::abs(from - to) == 1 ? tensor.transpose(from, to)
                                    : tensor.movedim(from, to);
}

// Whether (rows, ...) is stored column after column, as attention scores are. Each column is then a
// batch of its own, and needs no transposing; see Raggedness::tiled.
inline bool rows_are_innermost(const Tensor& rows) {
  return rows.dim() > 1 && !rows.is_contiguous_or_false() &&
         move_dim(rows, 0, rows.dim() - 1).is_contiguous_or_false();
}

inline Tensor cast(const Tensor& tensor, at::ScalarType dtype) {
  return tensor.scalar_type() == dtype ? tensor : tensor.to(dtype);
}

// Inference tensors count no versions, so theirs is always 0.
inline int64_t version_of(const Tensor& tensor) {
  return tensor.is_inference() ? 0 : tensor._version();
}

inline Tensor iota(const SymInt& count, at::Device device) {
  return at::arange(at::Scalar(count), at::TensorOptions(at::kLong).device(device));
}

} // namespace jagged
