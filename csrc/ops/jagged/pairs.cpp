#include "ops/jagged/pairs.h"

#include "core/layout/host_copy.h"
#include "core/layout/host_vector.h"
#include "core/layout/required_ops.h"
#include "core/tensor/wrap.h"
#include "kernels/cpu/search.h"
#include "kernels/cpu/transpose.h"
#include "ops/jagged/define.h"
#include "ops/jagged/matmul.h"
#include "ops/jagged/recycling.h"
#include "ops/jagged/sequences.h"

namespace jagged {
namespace {

using prim::In;

Tensor with_ones(In rows) {
  return at::constant_pad_nd(rows, {0, 1}, 1);
}

bool fits_kernel(In x) {
  return is_plain_on_cpu(x) && x.scalar_type() == at::kFloat && x.is_contiguous() &&
         !may_be_differentiated(x);
}

// Far from the origin the product loses digits. The dense op spares small clouds that.
void redo_small_pairs(const Tensor& squares, In a, In b, const Sequences& down,
                      const Sequences& across) {
  std::vector<int64_t> cells, left, right;
  for (int64_t i = 0, first = 0; i < down.count(); ++i) {
    const int64_t rows = down.length(i), columns = across.length(i);
    for (int64_t k = 0; std::max(rows, columns) <= kFewPoints && k < rows * columns; ++k) {
      cells.push_back(first + k);
      left.push_back(down.host()[i] + k / columns);
      right.push_back(across.host()[i] + k % columns);
    }
    first += rows * columns;
  }
  if (!cells.empty()) {
    const auto index = [&](at::IntArrayRef places) {
      return upload(host_vector(places), a.device());
    };
    const Tensor gaps = a.index_select(0, index(left)).sub_(b.index_select(0, index(right)));
    squares.index_copy_(1, index(cells), gaps.square_().sum(-1).t());
  }
}

// One product gives |a|^2 - 2 a.b + |b|^2.
Tensor pair_distances(const Backend& backend, In a, In b, In a_offsets, In b_offsets,
                      SymInt cells) {
  constexpr const char* kOp = "jagged::_pair_distances";
  const Sequences down(backend, kOp, a_offsets, a), across(backend, kOp, b_offsets, b);
  check_floating(kOp, a);
  check_dense(kOp, "a", a, 3);
  check_matches(kOp, "b", b, {b.sym_size(0), a.sym_size(1), a.sym_size(2)}, a);
  const Tensor left = with_ones(at::cat({a * -2, a.square().sum(-1, true)}, -1));
  const Tensor right = at::cat({with_ones(b), b.square().sum(-1, true)}, -1);
  const c10::impl::ExcludeDispatchKeyGuard keeps_dtype(c10::autocast_dispatch_keyset);
  Tensor squares = prim::pair_matmul(cast(left, a.scalar_type()), cast(right, a.scalar_type()),
                                     a_offsets, b_offsets, std::move(cells));
  if (!is_opaque(squares) && down.is_known() && across.is_known()) { // It must not wait.
    redo_small_pairs(squares, a, b, down, across);
  }
  if (!fits_kernel(squares)) {
    return squares.clamp_min_(0).sqrt_();
  }
  kernels::cpu::search_kernels().take_roots(squares.numel(), squares.data_ptr<float>());
  return squares;
}

Gradients distances_derivative(const Recorded& r) {
  const Tensor& distances = r.results[0];
  Tensor ratios;
  if (!r.is_differentiated && fits_kernel(r.grad) && fits_kernel(distances)) {
    ratios = new_recycled(distances, distances.sym_sizes());
    kernels::cpu::search_kernels().divide_by_distances(
        ratios.numel(), r.grad.const_data_ptr<float>(), distances.const_data_ptr<float>(),
        ratios.data_ptr<float>());
  } else {
    const Tensor is_zero = distances.logical_not();
    ratios = (r.grad / distances.masked_fill(is_zero, 1)).masked_fill_(is_zero, 0);
  }
  const auto pull = [&](int own) {
    const Tensor sums =
        prim::pair_apply(ratios, with_ones(r[1 - own]), r[2], r[3], r.shapes[own][0], own == 1);
    return r[own] * sums.slice(-1, -1) - sums.slice(-1, 0, -1);
  };
  return {r.wanted[0] ? pull(0) : Tensor(), r.wanted[1] ? pull(1) : Tensor()};
}

Tensor transposed_cells(const Backend& backend, In cells, In a_offsets, In b_offsets, SymInt a_rows,
                        SymInt b_rows) {
  constexpr const char* kOp = "jagged::_transposed_cells";
  const Sequences down(backend, kOp, a_offsets, a_rows, cells);
  const Sequences across(backend, kOp, b_offsets, b_rows, cells);
  const Tensor starts = down.pair_offsets(across, cells.sym_size(0));
  Tensor out = new_recycled(cells, cells.sym_sizes());
  if (is_complete(out)) {
    return out;
  }
  TORCH_CHECK_NOT_IMPLEMENTED(cells.is_cpu(), kOp, ": expected the CPU, but got ", cells.device());
  kernels::cpu::transpose({down.count(), down.host().data(), across.host().data(),
                           starts.const_data_ptr<int64_t>(), down.byte_rows(cells).width,
                           cells.contiguous().const_data_ptr(), out.data_ptr()});
  return out;
}

Gradients transposed_derivative(const Recorded& r) {
  return {prim::transposed_cells(r.grad, r[2], r[1], r.arguments[4].toSymInt(),
                                 r.arguments[3].toSymInt())};
}

} // namespace

std::vector<Definition> pairs_primitives() {
  return {define(prim::pair_distances,
                 "(Tensor a, Tensor b, Tensor a_offsets, Tensor b_offsets, SymInt cells) -> Tensor",
                 pair_distances, {distances_derivative, Keep::Both}),
          define(prim::transposed_cells,
                 "(Tensor values, Tensor a_offsets, Tensor b_offsets, SymInt a_rows, "
                 "SymInt b_rows) -> Tensor",
                 transposed_cells, {transposed_derivative}, Trait::ByColumns)};
}

} // namespace jagged
