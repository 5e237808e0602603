// Matrix products.
#include "ops/jagged/matmul.h"
#include "ops/aten/engine/align.h"
#include "ops/aten/engine/lists.h"
#include "ops/aten/helpers/along.h"
#include "ops/aten/helpers/broadcast.h"
#include "ops/aten/helpers/heads.h"
#include "ops/aten/helpers/reducers.h"
#include "ops/aten/lists/rules.h"
#include "ops/jagged/linear.h"
#include "ops/jagged/pairs.h"

namespace jagged {
namespace {

bool ragged_at(const Tensor& x, int64_t from_end) {
  return is_jagged(x) && structure_of(x).is_ragged(x.dim() + from_end);
}

bool has_ragged_matrices(const Tensor& x) {
  return ragged_at(x, -1) || ragged_at(x, -2);
}

// (B, ..., j, K) @ (B, ..., K, N)
Tensor ragged_by_dense(const Tensor& a, const Tensor& b) {
  if (b.dim() < a.dim() || known_equal(b.sym_size(0), 1)) {
    const Jagged x = unwrap(a);
    return wrap({x.values.matmul(b.dim() < a.dim() ? b : b.squeeze(0)), x.structure});
  }
  const Heads heads("matmul", {a, b});
  const Jagged x = unwrap(a);
  return heads.wrap_rows(prim::matmul(heads.rows(x), x.offsets(), heads.matrices(b)),
                         x.structure.raggedness);
}

// (B, ..., j, K) @ (B, ..., K, j'), or another primitive on the same pairs
Tensor outer_product(const Tensor& a, const Tensor& b,
                     decltype(prim::pair_matmul)& primitive = prim::pair_matmul) {
  const Heads heads("matmul", {a, b});
  const Jagged left = unwrap(a);
  const Jagged right = unwrap(b.mT());
  const BoxPtr pairs = Box::of({left.structure.raggedness, right.structure.raggedness});
  return heads.wrap_cells(primitive(heads.rows(left), heads.rows(right), left.offsets(),
                                    right.offsets(), pairs->cells()->row_count()),
                          pairs);
}

// (B, ..., M or j', j) @ (B, ..., j, N)
Tensor over_ragged(const Tensor& a, const Tensor& b) {
  const Heads heads("matmul", {a, b});
  const Jagged right = make_ragged("matmul", heads.with_rank(b), heads.rank() - 2, heads.batch());
  if (!ragged_at(a, -2) || !ragged_at(a, -1)) {
    const Jagged left =
        make_ragged("matmul", heads.with_rank(a).mT(), heads.rank() - 2, heads.batch());
    left.raggedness().require_same_lengths("matmul", right.raggedness());
    if (!left.structure.box) {
      return heads.unfold(prim::contract(heads.rows(left), heads.rows(right), left.offsets()), 1);
    }
  }
  const Jagged left = unwrap(a);
  const Box& pairs = *left.structure.box;
  const bool transposed = left.dim() == heads.rank() - 1;
  const RaggednessPtr& kept = transposed ? pairs.side(1) : pairs.side(0);
  (transposed ? pairs.side(0) : pairs.side(1))->require_same_lengths("matmul", right.raggedness());
  return heads.wrap_rows(
      prim::pair_apply(heads.cells(left), heads.rows(right), pairs.side(0)->offsets(),
                       pairs.side(1)->offsets(), kept->row_count(), transposed),
      kept);
}

// Both have matrices with two ragged dims, or one has and the product has too.
Tensor pair_by_sequence(const Tensor& a, const Tensor& b) {
  const int64_t rank = a.dim();
  const SymInt batch = a.sym_size(0);
  const auto both = [&](const Tensor& x) {
    return wrap(
        make_ragged("matmul", wrap(make_ragged("matmul", x, rank - 2, batch)), rank - 1, batch));
  };
  const Tensor left = both(a);
  const Tensor right = both(b);
  structure_of(left).along(rank - 1)->require_same_lengths("matmul",
                                                           *structure_of(right).along(rank - 2));
  std::vector<Tensor> cells;
  for (const auto lefts = left.unbind(), rights = right.unbind(); cells.size() < lefts.size();) {
    cells.push_back(lefts[cells.size()].matmul(rights[cells.size()]).flatten(-2));
  }
  const BoxPtr pairs =
      Box::of({structure_of(left).along(rank - 2), structure_of(right).along(rank - 1)});
  return wrap({at::cat(cells, -1).unsqueeze(-1), Structure::of(pairs, {rank - 2, rank - 1})});
}

// A jagged operand is batch-first, with two more dims and no fewer than the other operand.
Tensor product_of(const Tensor& a, const Tensor& b) {
  if (!is_jagged(b) && b.dim() <= 2 && !ragged_at(a, -1)) {
    const Jagged x = unwrap(a);
    return wrap({x.values.matmul(b), x.structure});
  }
  if (a.dim() == 1) {
    return product_of(a.unsqueeze(0), b).squeeze(-2);
  }
  if (b.dim() == 1) {
    return product_of(a, b.unsqueeze(1)).squeeze(-1);
  }
  if (!has_ragged_matrices(a) && !has_ragged_matrices(b)) {
    const Broadcast broadcast("matmul", {a, b});
    return broadcast.wrap(broadcast.values(a).matmul(broadcast.values(b)));
  }
  if (const std::optional<Level> level = Level::before_last("matmul", {a, b}, 2)) {
    const bool shares_matrix = !is_jagged(b) && !ragged_at(a, -1) &&
                               (b.dim() < a.dim() || known_equal(b.sym_size(0), 1)) &&
                               known_equal(product(b.sym_sizes().slice(0, b.dim() - 2)), 1);
    if (!shares_matrix) {
      return level->result(level->operand(a).matmul(level->operand(b)));
    }
  }
  if (ragged_at(a, -1) || ragged_at(b, -2)) {
    return !ragged_at(b, -1) && (!ragged_at(a, -2) || ragged_at(a, -1)) ? over_ragged(a, b)
           : !ragged_at(a, -2) && (!ragged_at(b, -1) || ragged_at(b, -2))
               ? over_ragged(b.mT(), a.mT()).mT()
               : pair_by_sequence(a, b);
  }
  if (ragged_at(a, -2) && ragged_at(b, -1)) {
    return outer_product(a, b);
  }
  return is_jagged(a) ? ragged_by_dense(a, b) : ragged_by_dense(b.mT(), a.mT()).mT();
}

// The same with the batch dims anywhere.
Tensor any_product(const Tensor& a, const Tensor& b) {
  const int64_t rank = std::max(a.dim(), b.dim());
  const auto is_ready = [&](const Tensor& x) {
    return !is_jagged(x) || (position_of(x).is_first() && x.dim() == rank && rank > 2);
  };
  if (is_ready(a) && is_ready(b)) {
    return is_jagged(a) || is_jagged(b) ? product_of(a, b) : a.matmul(b);
  }
  if (!is_jagged(b) && b.dim() == 2 && structure_of(a).ends_in_regular(1, a.dim())) {
    const Jagged x = unwrap(a);
    return wrap({x.values.matmul(b), x.structure});
  }
  if (a.dim() == 1 && b.dim() == 1) {
    return any_product(a.unsqueeze(0), b.unsqueeze(1)).squeeze(-1).squeeze(-1);
  }
  if (a.dim() == 1) {
    return any_product(a.unsqueeze(0), b).squeeze(-2);
  }
  if (b.dim() == 1) {
    return any_product(a, b.unsqueeze(1)).squeeze(-1);
  }
  // Where the batch is the rows of a or the columns of b, each sequence has a matrix of one.
  const auto has_batch_at = [](const Tensor& x, int64_t from_end) {
    return is_jagged(x) && position_of(x).is_at(x.dim() + from_end);
  };
  TORCH_CHECK_NOT_IMPLEMENTED(
      !has_batch_at(a, -1) && !has_batch_at(b, -2),
      "matmul: cannot sum over the batch dim of a jagged tensor, but got shapes ", a.sym_sizes(),
      " and ", b.sym_sizes());
  if (has_batch_at(a, -2)) {
    return any_product(a.unsqueeze(-2), b.dim() > 2 ? b.unsqueeze(-3) : b).squeeze(-2);
  }
  if (has_batch_at(b, -1)) {
    return any_product(b.mT(), a.mT()).mT();
  }
  const Alignment alignment("matmul", {a, b}, 2);
  return with_batch_at(any_product(alignment.operand(a), alignment.operand(b)),
                       alignment.position());
}

Results matmul(Call& call) {
  const Tensor a = call.tensor();
  const Tensor b = call.tensor(1);
  TORCH_CHECK(a.dim() > 0 && b.dim() > 0,
              "matmul: both operands need at least 1 dim, but got a scalar");
  return as_batch_if_it_fits("matmul", any_product(a, b), {a, b});
}

Results matmul_of_lists(Call& call, RuleFunction usual) {
  const Tensor a = call.tensor(), b = call.tensor(1);
  const bool is_layer = !is_jagged(b) && b.dim() > 0 && b.dim() <= 2 && !ragged_at(a, -1);
  return is_layer ? usual(call) : lists::on_last(call, b.dim() == 1 ? 1 : 2);
}

// With `kAdds`, the first argument is added to the product of the next two.
template <bool kAdds>
Results bmm(Call& call) {
  const Tensor a = call.tensor(kAdds ? 1 : 0);
  const Tensor b = call.tensor(kAdds ? 2 : 1);
  TORCH_CHECK(a.dim() == 3 && b.dim() == 3 && a.sym_size(0) == b.sym_size(0), call.name(),
              ": expected two batches of one size with 3 dims, but got shapes ", a.sym_sizes(),
              " and ", b.sym_sizes());
  const Tensor result = a.matmul(b);
  if (!kAdds) {
    return result;
  }
  const at::Scalar beta = call["beta"].toScalar();
  const Tensor scaled = result * call["alpha"].toScalar();
  return beta.equal(0) ? scaled : at::add(scaled, call.tensor(), beta);
}

Results linear(Call& call) {
  if (const Tensor& x = call[0].toTensor(); is_jagged(x) &&
                                            structure_of(x).ends_in_regular(1, x.dim()) &&
                                            !is_jagged(call[1]) && !is_jagged(call[2])) {
    const Tensor& weight = call[1].toTensor();
    const Tensor bias = call.tensor("bias");
    Jagged input = unwrap(x);
    const bool is_traced = input.raggedness().opaque();
    const OptionalTensor added = bias.defined() ? OptionalTensor(bias) : std::nullopt;
    if ((is_traced ? linear_kernel_will_pay : linear_kernel_pays)(input.values, weight, bias)) {
      return wrap({prim::linear(input.values, weight, added), std::move(input.structure)});
    }
    if (!is_traced) {
      return wrap({at::linear(input.values, weight, added), std::move(input.structure)});
    }
    if (!x.is_cpu() || !bias.defined() || bias.dim() != 1 ||
        bias.scalar_type() != x.scalar_type() || x.itemsize() < 4) {
      return on_values(call, 1);
    }
    // On the CPU, addmm first copies the bias into every row. A compiler adds it in the next loop
    // instead, if a view hides the product from the pattern that would make an addmm again.
    call["bias"] = IValue();
    return (on_values(call, 1).tensor().unsqueeze(-2) + bias).squeeze(-2);
  }
  const Tensor result = call.tensor().matmul(call.tensor(1).t());
  return call.tensor("bias").defined() ? result + call.tensor("bias") : result;
}

Results vecdot(Call& call) {
  return (call.tensor().conj() * call.tensor(1)).sum(call["dim"].toInt());
}

Results cdist(Call& call) {
  const Tensor a = call.tensor();
  const Tensor b = call.tensor(1);
  const double p = call["p"].toDouble();
  TORCH_CHECK_NOT_IMPLEMENTED(
      p >= 0 && a.dim() >= 2 && b.dim() >= 2 && !ragged_at(a, -1) && !ragged_at(b, -1) &&
          a.sym_size(-1) == b.sym_size(-1),
      "cdist: expected p of 0 or more and points of one regular size, but got p = ", p,
      " and shapes ", a.sym_sizes(), " and ", b.sym_sizes());
  const auto is_cloud = [](const Tensor& x) {
    return ragged_at(x, -2) && structure_of(x).has_one_ragged_dim();
  };
  // As the dense op does: exact differences for few points, and a matrix product for many. The
  // primitive chooses for each cloud. Otherwise one small cloud decides for all.
  const bool are_clouds = is_cloud(a) && is_cloud(b) && a.dim() == b.dim();
  const auto has_few = [&](const Tensor& x) {
    if (!ragged_at(x, -2)) {
      return x.sym_size(-2) <= kFewPoints;
    }
    const Raggedness& counts = *structure_of(x).along(x.dim() - 2);
    return counts.opaque()
               ? !are_clouds
               : (are_clouds ? counts.facts().longest : counts.facts().shortest) <= kFewPoints;
  };
  const int64_t mode = call.get<int64_t>("compute_mode").value_or(0);
  if (p != 2 || mode == 2 || (mode == 0 && has_few(a) && has_few(b))) {
    return at::linalg_vector_norm(a.unsqueeze(-2) - b.unsqueeze(-3), p, -1);
  }
  if (are_clouds) {
    return outer_product(a, b.mT(), prim::pair_distances);
  }
  const Tensor left = a.square().sum(-1, true);
  const Tensor right = b.square().sum(-1, true);
  const Tensor squares = at::cat({a * -2, left, at::ones_like(left)}, -1)
                             .matmul(at::cat({b, at::ones_like(right), right}, -1).mT());
  return safe_root(squares.clamp_min(0), 2);
}

// The gradients as ops, as torch.nested offers them.
template <bool kIsLinear>
Results product_backward(Call& call) {
  const Tensor grad = call.tensor(kIsLinear ? 1 : 0);
  const Tensor a = call.tensor(kIsLinear ? 0 : 1);
  const Tensor b = kIsLinear ? call.tensor(2).t() : call.tensor(2);
  const auto flat = [](const Tensor& x) { return x.reshape_symint({-1, x.sym_size(-1)}); };
  Results results{grad.matmul(b.mH()),
                  b.dim() == 2 ? flat(a).mH().matmul(flat(grad)) : a.mH().matmul(grad)};
  if (kIsLinear) {
    results[1] = results.tensor(1).t();
    results.emplace_back(flat(grad).sum(0));
  }
  for (size_t i = 0; i < results.size(); ++i) {
    results[i] = call[3].toListRef()[i].toBool() ? results.tensor(i) : Tensor();
  }
  return results;
}

const RuleTable kRules(
    "Matrix products",
    {
        {"matmul linalg_matmul",
         matmul,
         "K",
         {.handling = Handling::Own, .broadcasts = true, .on_lists = matmul_of_lists}},
        {"bmm.", bmm<false>, "K", kComposite},
        {"baddbmm.", bmm<true>, "K", kComposite},
        {"linear", linear, "D", kOnValues},
        {"outer", decompose, "C", kComposite},
        {"linalg_vecdot", vecdot, "C", kComposite},
        {"cdist", cdist, "C", kOnMatrices},
        {"linear_backward", product_backward<true>, "C", kAcrossBatch},
        {"matmul_backward", product_backward<false>, "C", kAcrossBatch},
    });

} // namespace
} // namespace jagged
