#include "ops/jagged/matmul.h"

#include "core/layout/per_stream.h"
#include "ops/jagged/aten_eligibility.h"
#include "ops/jagged/define.h"
#include "ops/jagged/recycling.h"
#include "ops/jagged/sequences.h"

#include <ATen/record_function.h>

namespace jagged {
namespace {

using kernels::Extent;
using kernels::Matrices;

// Where the product of `like` reads offsets: kernels do so on their device, and the loop on the
// host.
const int64_t* offsets_for(const Tensor& like, const Sequences& sequences) {
  return sequences.backend().has_floating_kernel(like)
             ? sequences.offsets().const_data_ptr<int64_t>()
             : sequences.host().data();
}

// A tensor seen as one matrix for each sequence and head.
struct Operand {
  Tensor tensor;
  Matrices matrices;
  Tensor starts;

  // (rows, [heads,] columns)
  static Operand ragged(const Tensor& t, const Sequences& sequences) {
    return {t,
            {nullptr, offsets_for(t, sequences), t.stride(0), t.dim() == 3 ? t.stride(1) : 0,
             t.stride(0), t.stride(-1)}};
  }
  // (batch, [heads,] rows, columns)
  static Operand dense(const Tensor& t) {
    return {t,
            {nullptr, nullptr, t.stride(0), t.dim() == 4 ? t.stride(1) : 0, t.stride(-2),
             t.stride(-1)}};
  }
  // Contiguous (heads, cells)
  static Operand pairs(const Backend& backend, const Tensor& t, const Tensor& offsets) {
    const Tensor starts = backend.has_floating_kernel(t) ? offsets : on_host(offsets);
    return {
        t, {nullptr, starts.const_data_ptr<int64_t>(), 1, t.size(1), Matrices::kRagged, 1}, starts};
  }

  Operand transposed() const {
    Operand result = *this;
    std::swap(result.matrices.row_stride, result.matrices.column_stride);
    return result;
  }

  Matrices for_kernel() const {
    Matrices result = matrices;
    result.data = const_cast<void*>(tensor.const_data_ptr());
    return result;
  }

  Tensor of_sequence(int64_t i, int64_t heads, int64_t rows, int64_t columns) const {
    const auto [start, row_stride, column_stride] = matrices.place(i, rows, columns);
    return tensor.as_strided({heads, rows, columns},
                             {matrices.head_stride, row_stride, column_stride},
                             tensor.storage_offset() + start);
  }
};

Extent lengths(const Tensor& like, const Sequences& sequences) {
  return {offsets_for(like, sequences), sequences.total(), sequences.longest()};
}

Extent fixed(int64_t size) {
  return {nullptr, size};
}

int64_t heads_of(const Tensor& rows) {
  return rows.dim() == 3 ? rows.size(1) : 1;
}

// Runs the product on cuBLAS, if that can serve. A CUDA graph would keep the lengths that it saw.
bool blas_matmul(const Sequences& sequences, const kernels::GroupedMatmul& problem,
                 const Tensor& out) {
  const Backend& backend = sequences.backend();
  const auto capture = out.is_cuda() ? current_capture.load() : nullptr;
  if (backend.device == nullptr || backend.device->blas_matmul == nullptr ||
      !sequences.is_known() || (capture != nullptr && capture() != 0) ||
      !blas_fits(backend.capability(out.device()), out.element_size(), problem, sequences.host())) {
    return false;
  }
  RECORD_FUNCTION("cublasGemmGroupedBatchedEx", c10::ArrayRef<const IValue>());
  backend.device->blas_matmul(problem, sequences.host().data());
  return true;
}

Tensor multiply(const Sequences& sequences, int64_t heads, Extent m, Extent n, Extent k,
                const Operand& a, const Operand& b, const Operand& c) {
  const int64_t batch = sequences.count();
  if (sequences.backend().has_floating_kernel(c.tensor)) {
    const Operand& pairs = a.starts.defined() ? a : c;
    const bool has_pairs = pairs.starts.defined();
    const kernels::GroupedMatmul problem{kernel_dtype(c.tensor),
                                         batch,
                                         heads,
                                         m,
                                         n,
                                         k,
                                         a.for_kernel(),
                                         b.for_kernel(),
                                         c.for_kernel(),
                                         has_pairs ? pairs.tensor.size(1) : 0,
                                         allows_tf32()};
    if (has_pairs || !blas_matmul(sequences, problem, c.tensor)) {
      sequences.backend().kernels->matmul(problem);
    }
    return c.tensor;
  }
  for (int64_t i = 0; i < batch; ++i) {
    c.of_sequence(i, heads, m.of(i), n.of(i))
        .copy_(a.of_sequence(i, heads, m.of(i), k.of(i))
                   .bmm(b.of_sequence(i, heads, k.of(i), n.of(i))));
  }
  return c.tensor;
}

// Replaces `out` with the result of ATen's grouped GEMM, if that can serve. It takes each
// sequence's end, as int32.
bool grouped_gemm(const Tensor& a, const Tensor& b, const Sequences& sequences, Tensor& out) {
  if (heads_of(a) != 1 ||
      !grouped_gemm_fits({sequences.backend().capability(a.device()), a.scalar_type(),
                          sequences.count(), a.size(0), a.size(-1), b.size(-1)})) {
    return false;
  }
  const auto without_heads = [&](const Tensor& t) { return a.dim() == 3 ? t.squeeze(1) : t; };
  const bool contracts = a.dim() == b.dim();
  const Tensor left = aligned(without_heads(a).contiguous());
  const Tensor right = aligned(without_heads(b).contiguous());
  const Tensor product = at::_grouped_mm(contracts ? left.t() : left, right,
                                         ends_of(sequences.offsets()).to(at::kInt));
  if (contracts) { // nothing says that it writes the product of no rows
    product.masked_fill_(as_column(sequences.lengths() == 0, 3), 0);
  }
  out = product.view(out.sizes());
  return true;
}

// The head dim of (rows, [heads,] features), if it has one.
SymIntArrayRef head_shape(const char* op, const Tensor& rows) {
  TORCH_CHECK(rows.dim() == 2 || rows.dim() == 3, op,
              ": values must have shape (rows, features) or (rows, heads, features), but got ",
              rows.sym_sizes());
  return rows.sym_sizes().slice(1, rows.dim() - 2);
}

Tensor matmul(const Backend& backend, const Tensor& values, const Tensor& offsets,
              const Tensor& matrices) {
  constexpr const char* kOp = "jagged::matmul";
  const Sequences sequences(backend, kOp, offsets, values);
  const SymIntArrayRef heads = head_shape(kOp, values);
  check_dense(kOp, "matrices", matrices);
  const SymInt n = matrices.sym_size(-1);
  check_matches(kOp, "matrices", matrices,
                concat(concat({sequences.batch()}, heads), {values.sym_size(-1), n}), values);
  Tensor out = at::empty_symint(concat(concat({values.sym_size(0)}, heads), {n}), values.options());
  if (is_complete(out)) {
    return out;
  }
  if (grouped_gemm(values, matrices, sequences, out)) {
    return out;
  }
  return multiply(sequences, heads_of(values), lengths(out, sequences), fixed(out.size(-1)),
                  fixed(values.size(-1)), Operand::ragged(values, sequences),
                  Operand::dense(matrices), Operand::ragged(out, sequences));
}

Tensor contract(const Backend& backend, const Tensor& a, const Tensor& b, const Tensor& offsets) {
  constexpr const char* kOp = "jagged::contract";
  const Sequences sequences(backend, kOp, offsets, a);
  const SymIntArrayRef heads = head_shape(kOp, a);
  check_dense(kOp, "b", b);
  check_matches(kOp, "b", b, concat(concat({a.sym_size(0)}, heads), {b.sym_size(-1)}), a);
  Tensor out = at::empty_symint(
      concat(concat({sequences.batch()}, heads), {a.sym_size(-1), b.sym_size(-1)}), a.options());
  if (is_complete(out)) {
    return out;
  }
  if (grouped_gemm(a, b, sequences, out)) {
    return out;
  }
  return multiply(sequences, heads_of(a), fixed(a.size(-1)), fixed(b.size(-1)),
                  lengths(out, sequences), Operand::ragged(a, sequences).transposed(),
                  Operand::ragged(b, sequences), Operand::dense(out));
}

Tensor pair_matmul(const Backend& backend, const Tensor& a, const Tensor& b,
                   const Tensor& a_offsets, const Tensor& b_offsets, SymInt cells) {
  constexpr const char* kOp = "jagged::_pair_matmul";
  const Sequences down(backend, kOp, a_offsets, a);
  const Sequences across(backend, kOp, b_offsets, b);
  TORCH_CHECK(a.dim() == 3, kOp, ": a must have shape (rows, heads, features), but got ",
              a.sym_sizes());
  check_matches(kOp, "b", b, {b.sym_size(0), a.sym_size(1), a.sym_size(2)}, a);
  const Tensor offsets = down.pair_offsets(across, cells);
  Tensor out = new_recycled(a, {a.sym_size(1), cells});
  if (is_complete(out)) {
    return out;
  }
  return multiply(down, a.size(1), lengths(out, down), lengths(out, across), fixed(a.size(2)),
                  Operand::ragged(a, down), Operand::ragged(b, across).transposed(),
                  Operand::pairs(backend, out, offsets));
}

Tensor pair_apply(const Backend& backend, const Tensor& pairs, const Tensor& b,
                  const Tensor& a_offsets, const Tensor& b_offsets, SymInt rows, bool transposed) {
  constexpr const char* kOp = "jagged::_pair_apply";
  const Sequences inner(backend, kOp, transposed ? a_offsets : b_offsets, b);
  const Sequences outer(backend, kOp, transposed ? b_offsets : a_offsets, rows, b);
  TORCH_CHECK(b.dim() == 3, kOp, ": b must have shape (rows, heads, features), but got ",
              b.sym_sizes());
  check_dense(kOp, "pairs", pairs);
  check_matches(kOp, "pairs", pairs, {b.sym_size(1), pairs.sym_size(-1)}, b);
  const Tensor offsets = outer.pair_offsets(inner, pairs.sym_size(1));
  Tensor out = new_rows(b, {rows});
  if (is_complete(out)) {
    return out;
  }
  const Operand left = Operand::pairs(backend, pairs.contiguous(), offsets);
  return multiply(outer, b.size(1), lengths(out, outer), fixed(b.size(2)), lengths(out, inner),
                  transposed ? left.transposed() : left, Operand::ragged(b, inner),
                  Operand::ragged(out, outer));
}

Gradients matmul_derivative(const Recorded& r) {
  return {r.wanted[0] ? prim::matmul(r.grad, r[1], r[2].mH()) : Tensor(), Tensor(),
          r.wanted[2] ? prim::contract(r[0].conj(), r.grad, r[1]) : Tensor()};
}

Gradients contract_derivative(const Recorded& r) {
  return {r.wanted[0] ? prim::matmul(r[1].conj(), r[2], r.grad.mT()) : Tensor(),
          r.wanted[1] ? prim::matmul(r[0].conj(), r[2], r.grad) : Tensor()};
}

Gradients pair_matmul_derivative(const Recorded& r) {
  return {r.wanted[0] ? prim::pair_apply(r.grad, r[1].conj(), r[2], r[3], r.shapes[0][0], false)
                      : Tensor(),
          r.wanted[1] ? prim::pair_apply(r.grad, r[0].conj(), r[2], r[3], r.shapes[1][0], true)
                      : Tensor()};
}

Gradients pair_apply_derivative(const Recorded& r) {
  const bool transposed = r.arguments[5].toBool();
  const Tensor b = r[1].conj();
  return {r.wanted[0] ? prim::pair_matmul(transposed ? b : r.grad, transposed ? r.grad : b, r[2],
                                          r[3], r.shapes[0][1])
                      : Tensor(),
          r.wanted[1]
              ? prim::pair_apply(r[0].conj(), r.grad, r[2], r[3], r.shapes[1][0], !transposed)
              : Tensor()};
}

} // namespace

std::vector<Definition> matmul_primitives() {
  return {
      define(prim::matmul, "(Tensor values, Tensor offsets, Tensor matrices) -> Tensor", matmul,
             {matmul_derivative, Keep::Inputs}, Trait::AutocastsLower),
      define(prim::contract, "(Tensor a, Tensor b, Tensor offsets) -> Tensor", contract,
             {contract_derivative, Keep::Inputs}, Trait::AutocastsLower),
      define(prim::pair_matmul,
             "(Tensor a, Tensor b, Tensor a_offsets, Tensor b_offsets, SymInt cells) -> Tensor",
             pair_matmul, {pair_matmul_derivative, Keep::Inputs}, Trait::AutocastsLower),
      define(prim::pair_apply,
             "(Tensor pairs, Tensor b, Tensor a_offsets, Tensor b_offsets, SymInt rows, bool "
             "transposed) -> Tensor",
             pair_apply, {pair_apply_derivative, Keep::Inputs}, Trait::AutocastsLower),
  };
}

} // namespace jagged
