#include "ops/jagged/broadcast.h"

#include "core/layout/required_ops.h"
#include "ops/jagged/define.h"
#include "ops/jagged/reduce.h"
#include "ops/jagged/sequences.h"

namespace jagged {
namespace {

using kernels::Arithmetic;

Tensor broadcast(const Backend& backend, const Tensor& dense, const Tensor& offsets, SymInt rows) {
  constexpr const char* kOp = "jagged::broadcast";
  const Sequences sequences(backend, kOp, offsets, rows, dense);
  TORCH_CHECK(expect(dense.sym_size(0).sym_eq(sequences.batch())), kOp,
              ": expected one row for each of the ", sequences.batch(),
              " sequences that the offsets describe, but got shape ", dense.sym_sizes());
  Tensor out = new_rows(dense, {rows});
  if (is_complete(out)) {
    return out;
  }
  if (backend.kernels == nullptr) {
    return out.copy_(dense.repeat_interleave(sequences.lengths(), 0, out.size(0)));
  }
  backend.kernels->broadcast(sequences.byte_rows(out), dense.contiguous().const_data_ptr(),
                             out.data_ptr());
  return out;
}

template <Arithmetic kKind>
Tensor combine(const Backend& backend, const Tensor& values, const Tensor& dense,
               const Tensor& offsets) {
  constexpr std::array kNames{"jagged::_add", "jagged::_sub", "jagged::_mul", "jagged::_div"};
  const char* op = kNames[static_cast<size_t>(kKind)];
  const Sequences sequences(backend, op, offsets, values);
  check_matches(op, "dense", dense, concat({sequences.batch()}, values.sym_sizes().slice(1)),
                values);
  Tensor out = new_like(values);
  if (is_complete(out)) {
    return out;
  }
  if (!backend.has_floating_kernel(values)) {
    const Tensor other = broadcast(backend, dense, offsets, values.size(0));
    return out.copy_(kKind == Arithmetic::Add   ? values + other
                     : kKind == Arithmetic::Sub ? values - other
                     : kKind == Arithmetic::Mul ? values * other
                                                : values / other);
  }
  backend.kernels->combine(sequences.kernel_rows(values), kKind,
                           values.contiguous().const_data_ptr(),
                           dense.contiguous().const_data_ptr(), out.data_ptr());
  return out;
}

Gradients broadcast_derivative(const Recorded& r) {
  return {prim::sum(r.grad, r[1], std::nullopt)};
}

Tensor total(const Recorded& r, const Tensor& rows) {
  return prim::sum(rows, r[2], std::nullopt);
}

Gradients add_derivative(const Recorded& r) {
  return {r.grad, r.wanted[1] ? total(r, r.grad) : Tensor()};
}

Gradients sub_derivative(const Recorded& r) {
  return {r.grad, r.wanted[1] ? -total(r, r.grad) : Tensor()};
}

Gradients mul_derivative(const Recorded& r) {
  return {r.wanted[0] ? prim::mul(r.grad, r[1].conj(), r[2]) : Tensor(),
          r.wanted[1] ? total(r, r.grad * r[0].conj()) : Tensor()};
}

Gradients div_derivative(const Recorded& r) {
  const Tensor scaled = prim::div(r.grad, r[1].conj(), r[2]);
  return {scaled, r.wanted[1] ? -total(r, scaled * prim::div(r[0], r[1], r[2]).conj()) : Tensor()};
}

} // namespace

std::vector<Definition> broadcast_primitives() {
  const char* signature = "(Tensor values, Tensor dense, Tensor offsets) -> Tensor";
  return {
      define(prim::broadcast, "(Tensor dense, Tensor offsets, SymInt rows) -> Tensor", broadcast,
             {broadcast_derivative}, Trait::ByColumns),
      define(prim::add, signature, combine<Arithmetic::Add>, {add_derivative}, Trait::ByColumns),
      define(prim::sub, signature, combine<Arithmetic::Sub>, {sub_derivative}, Trait::ByColumns),
      define(prim::mul, signature, combine<Arithmetic::Mul>, {mul_derivative, Keep::Inputs},
             Trait::ByColumns),
      define(prim::div, signature, combine<Arithmetic::Div>, {div_derivative, Keep::Inputs},
             Trait::ByColumns),
  };
}

} // namespace jagged
