// One row for each sequence, met with all of that sequence's rows.
#include "ops/jagged/define.h"
#include "ops/jagged/sequences.h"

namespace jagged {
namespace {

using kernels::Arithmetic;

Tensor broadcast(const Tensor& dense, const Tensor& offsets, SymInt rows) {
  constexpr const char* kOp = "jagged::broadcast";
  const Sequences sequences(kOp, offsets, rows, dense);
  TORCH_CHECK(expect(dense.sym_size(0).sym_eq(sequences.batch())), kOp,
              ": expected one row for each of the ", sequences.batch(),
              " sequences that the offsets describe, but got shape ", dense.sym_sizes());
  Tensor out = new_rows(dense, {rows});
  if (is_complete(out)) {
    return out;
  }
  if (!has_copy_kernel(dense)) {
    return out.copy_(dense.repeat_interleave(sequences.lengths(), 0, out.size(0)));
  }
  kernels_for(out).broadcast(sequences.byte_rows(out), dense.contiguous().const_data_ptr(),
                             out.data_ptr());
  return out;
}

// values (op) broadcast(dense), in one pass.
template <Arithmetic kKind>
Tensor combine(const Tensor& values, const Tensor& dense, const Tensor& offsets) {
  constexpr std::array kNames{"jagged::_add", "jagged::_sub", "jagged::_mul", "jagged::_div"};
  const char* op = kNames[static_cast<size_t>(kKind)];
  const Sequences sequences(op, offsets, values);
  check_matches(op, "dense", dense, concat({sequences.batch()}, values.sym_sizes().slice(1)),
                values);
  Tensor out = new_like(values);
  if (is_complete(out)) {
    return out;
  }
  if (!has_floating_kernel(values)) {
    const Tensor other = broadcast(dense, offsets, values.size(0));
    return out.copy_(kKind == Arithmetic::Add   ? values + other
                     : kKind == Arithmetic::Sub ? values - other
                     : kKind == Arithmetic::Mul ? values * other
                                                : values / other);
  }
  kernels_for(out).combine(sequences.rows(values), kKind, values.contiguous().const_data_ptr(),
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

TORCH_LIBRARY_FRAGMENT(jagged, m) {
  define(m, prim::broadcast, "(Tensor dense, Tensor offsets, SymInt rows) -> Tensor", broadcast,
         {broadcast_derivative});
  const char* signature = "(Tensor values, Tensor dense, Tensor offsets) -> Tensor";
  define(m, prim::add, signature, combine<Arithmetic::Add>, {add_derivative});
  define(m, prim::sub, signature, combine<Arithmetic::Sub>, {sub_derivative});
  define(m, prim::mul, signature, combine<Arithmetic::Mul>, {mul_derivative, Keep::Inputs});
  define(m, prim::div, signature, combine<Arithmetic::Div>, {div_derivative, Keep::Inputs});
}

} // namespace jagged
