// Differentiable conversions between a jagged tensor and its values. A rule is
// wrap(dense_ops(unwrap(x))), and gets the derivatives of those dense ops.
#pragma once

#include "core/tensor/tensor_impl.h"

namespace jagged {

// An unwrapped jagged tensor.
struct Jagged {
  Tensor values;
  Structure structure;

  int64_t rank() const { return values.dim() + 1; }
  int64_t dim() const { return structure.dim; }
  const Raggedness& raggedness() const { return *structure.raggedness; }
  const Tensor& offsets() const { return raggedness().offsets(); }
  SymInt batch() const { return raggedness().batch(); }

  // rows() moves the ragged dim of the values to the front, as primitives need. from_rows() undoes
  // it.
  Tensor rows() const { return move_dim(values, dim() - 1, 0); }
  static Jagged from_rows(const Tensor& rows, Structure structure) {
    Tensor values = move_dim(rows, 0, structure.dim - 1);
    return {std::move(values), std::move(structure)};
  }

  Jagged packed() const { return {raggedness().compact(values, dim() - 1), structure.packed()}; }

  // The same without the other ragged dims, of size 1: (cells, the regular dims in order).
  Tensor cells() const;
  static Jagged from_cells(const Tensor& cells, Structure structure);

  // The same tensor, with the sides of its box stored in another order.
  Jagged in_order(at::IntArrayRef dims) const;
  Jagged with_first(int64_t dim) const;
  Jagged with_last(int64_t dim) const;
};

// The stored values of a jagged tensor, with their holes and no history. A dense tensor is its own.
inline Tensor stored_elements(const Tensor& x) {
  return is_jagged(x) ? impl_of(x).values() : x;
}

// The tensor that autograd takes x for a view of, or else x.
inline Tensor base_of(const Tensor& x) {
  return x.is_view() ? Tensor(x._base()) : x;
}

// The values of x without holes, for reading.
Jagged unwrap(const Tensor& x);
// Makes a jagged tensor of new values, which nobody else may hold.
Tensor wrap(const Jagged& x);
Tensor wrap(Jagged&& x);

// Like unwrap and wrap, but these keep the holes and are autograd views, so that writes and their
// gradients pass through.
Jagged unwrap_view(const Tensor& x);
Tensor wrap_view(Jagged x);
// wrap_view, for a view of x. If x is a copy that passes on its writes, so does the view.
Tensor view_of(const Tensor& x, Jagged view);
// unwrap_view, for values that are handed to the user.
Tensor exposed_values(const Tensor& x);

// The values of `x` in the order of `target`, whose ragged dims and lengths it must have.
Tensor values_as(std::string_view op, const Jagged& x, const Structure& target);

// The same memory, with the batch dim shown elsewhere.
Tensor with_batch(const Tensor& x, BatchPosition position);

// A scope in which autograd replays dense views as the ops that made them. By default it uses
// as_strided, with a storage offset that would be wrong for a gradient.
class ReplayViews {
 public:
  ReplayViews() : before_(state().get_view_replay_enabled()) {
    state().set_view_replay_enabled(true);
  }
  ReplayViews(const ReplayViews&) = delete;
  ReplayViews& operator=(const ReplayViews&) = delete;
  ~ReplayViews() { state().set_view_replay_enabled(before_); }

 private:
  static c10::AutogradState& state() { return c10::AutogradState::get_tls_state(); }
  bool before_;
};

// Whether an op on this tensor is being recorded by autograd.
bool records_gradient(const Tensor& tensor);

// Whether the last step in the history of a jagged tensor is not a rule's, as after an
// autograd.Function.
bool has_foreign_history(const Tensor& x);

// Whether a derivative of an op on this tensor may be taken, in either mode and at any level of
// torch.func.
bool may_be_differentiated(const Tensor& tensor);

} // namespace jagged
