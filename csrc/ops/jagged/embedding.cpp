#include "ops/jagged/embedding.h"

namespace jagged {
namespace {

// Adds each row of `grad` whose mask is set to the table's row at its index. Graph passes call it.
Tensor table_gradient(const Backend&, const Tensor& grad, const Tensor& indices, const Tensor& mask,
                      SymInt rows) {
  if (is_opaque(grad)) {
    return at::empty_symint({rows, grad.sym_size(-1)}, grad.options());
  }
  const int64_t count = rows.expect_int(), skipped = -1;
  const Tensor places = (indices + count).where(indices < 0, indices).where(mask, skipped);
  return at::embedding_dense_backward(grad, places, count, skipped, false);
}

constinit const prim::Primitive<Tensor(prim::In, prim::In, prim::In, SymInt)> kTableGradient{
    "_table_gradient"};

} // namespace

std::vector<Definition> embedding_primitives() {
  return {define(kTableGradient,
                 "(Tensor grad, Tensor indices, Tensor mask, SymInt rows) -> Tensor",
                 table_gradient)};
}

} // namespace jagged
