// Ops that treat each element on its own.
#include "ops/aten/engine/recycled_result.h"
#include "ops/aten/engine/write.h"
#include "ops/aten/helpers/along.h"
#include "ops/aten/helpers/broadcast.h"
#include "ops/jagged/broadcast.h"

namespace jagged {
namespace {

using Operands = c10::SmallVector<Tensor, 4>;

Operands operands_of(const Call& call) {
  Operands operands;
  call.for_each_tensor([&](const Tensor& tensor) { operands.push_back(tensor); });
  return operands;
}

Results in_place(Call& call) {
  const Tensor self = call.tensor();
  TORCH_CHECK(is_jagged(self), call.name(),
              ": cannot write a jagged result into a dense tensor of shape ", self.sym_sizes());
  write_into(self, [&](const Jagged& target) {
    const Broadcast broadcast(call.name(), target.structure, target.rank());
    call[0] = IValue();
    call.map_tensors([&](const Tensor& operand) { return broadcast.values(operand); });
    call[0] = target.values;
    call.finish();
  });
  return self;
}

Results pointwise(Call& call) {
  if (call.writes(0)) {
    return in_place(call);
  }
  const Broadcast broadcast(call.name(), operands_of(call));
  std::pair<Tensor, Tensor> last; // so that x * x packs a slice once
  call.map_tensors([&](const Tensor& operand) {
    if (!operand.is_same(last.first)) {
      last = {operand, broadcast.values(operand)};
    }
    return last.second;
  });
  last = {};
  Results results = finish_recycling(call);
  for (IValue& result : results) {
    // A loss that has been reduced is a scalar, and stays dense.
    if (result.isTensor() && result.toTensor().dim() > 0) {
      result = wrap({std::move(result).toTensor(), broadcast.structure()});
    }
  }
  return results;
}

// x (op) a (batch, 1, ...) operand, without spreading that operand over the rows first.
std::optional<Tensor> fused(Call& call, const prim::Combine& combine, bool commutes) {
  const bool swapped = commutes && !is_jagged(call[0]);
  const Tensor& x = call[swapped ? 1 : 0].toTensor();
  const Tensor& dense = call[swapped ? 0 : 1].toTensor();
  if (!is_jagged(x) || is_jagged(dense) || dense.dim() != x.dim() || !x.is_floating_point() ||
      dense.scalar_type() != x.scalar_type()) {
    return std::nullopt;
  }
  const Broadcast broadcast(call.name(), {x});
  const std::optional<at::Scalar> alpha = call.get<at::Scalar>("alpha");
  if (!broadcast.is_per_sequence(dense) || (alpha && (alpha->isSymbolic() || !alpha->equal(1)))) {
    return std::nullopt;
  }
  const Jagged values = unwrap(x);
  const Tensor rows = values.rows();
  const Tensor operand = broadcast.per_sequence(dense);
  const SymShape shape = concat({operand.sym_size(0)}, rows.sym_sizes().slice(1));
  if (!at::is_expandable_to(operand.sym_sizes(), shape)) {
    return std::nullopt;
  }
  return wrap(Jagged::from_rows(combine(rows, operand.expand_symint(shape), values.offsets()),
                                values.structure));
}

template <const prim::Combine& kCombine, bool kCommutes>
Results arithmetic(Call& call) {
  const std::optional<Tensor> result = fused(call, kCombine, kCommutes);
  return result ? *result : pointwise(call);
}

// After adding into a leaf's gradient, autograd would compare layouts by integer sizes, and fail.
template <RuleFunction kAdd>
Results accumulating(Call& call) {
  if (is_accumulating_gradient()) {
    excuse_gradient_layout();
  }
  return kAdd(call);
}

Results dropout(Call& call) {
  return call["train"].toBool() ? pointwise(call) : call.tensor();
}

Results broadcast_tensors(Call& call) {
  const Operands operands = operands_of(call);
  const Broadcast broadcast(call.name(), operands);
  std::vector<Tensor> values;
  std::ranges::transform(operands, std::back_inserter(values),
                         [&](const Tensor& operand) { return broadcast.values(operand); });
  std::vector<Tensor> results = at::broadcast_tensors(values);
  for (size_t i = 0; i < results.size(); ++i) {
    const bool unchanged =
        is_jagged(operands[i]) &&
        TORCH_GUARD_OR_FALSE(
            c10::sym_equals(impl_of(operands[i]).values().sym_sizes(), results[i].sym_sizes())) &&
        structure_of(operands[i]).stored_order() == broadcast.structure().stored_order();
    results[i] =
        unchanged ? operands[i] : read_only(broadcast.wrap(results[i]), "broadcast_tensors");
  }
  return results;
}

bool same_shape(const Tensor& a, const Tensor& b) {
  return same_sizes(a.sym_sizes(), b.sym_sizes());
}

Results equal(Call& call) {
  if (!same_shape(call.tensor(), call.tensor(1))) {
    return Results::of(false);
  }
  const Tensor same = call.tensor() == call.tensor(1);
  return Results::of((is_jagged(same) ? unwrap(same).values : same).all().item<bool>());
}

Results is_same_size(Call& call) {
  const Tensor a = call.tensor();
  const Tensor b = call.tensor(1);
  const bool same = same_shape(a, b);
  TORCH_CHECK_NOT_IMPLEMENTED(same || a.dim() != b.dim() || !is_opaque(stored_elements(a)),
                              "is_same_size needs the lengths, which are unknown while tracing");
  return Results::of(same);
}

// For ops that look each element up in their other arguments.
template <int kOperand>
Results lookup(Call& call) {
  TORCH_CHECK_NOT_IMPLEMENTED(is_jagged(call[kOperand]), call.name(), ": only the argument ",
                              call.schema().arguments()[kOperand].name(), " may be jagged");
  return on_values(call);
}

Results embedding_renorm(Call& call) {
  call[1] = unwrap(call.tensor(1)).values;
  return call.finish();
}

// The first rule also takes every op that ATen tags as pointwise.
const RuleTable kRules(
    "Pointwise",
    {
        {"__and__ __or__ __iand__ __ior__ __irshift__ abs_ absolute absolute_ arccos arccosh "
         "arcsin arcsinh arctan arctan2 arctanh "
         "bernoulli bernoulli_ binomial cauchy_ complex copy_ copysign_ divide dropout_ "
         "alpha_dropout alpha_dropout_ eq_ exponential_ fill fill_ fix "
         "floor_divide floor_divide_ gcd_ ge_ gelu_ geometric_ gt_ hardswish "
         "hardswish_ isclose isreal lcm_ le_ "
         "_conj_physical leaky_relu "
         "log_normal_ log_sigmoid lt_ masked_fill masked_fill_ max.other min.other mish_ multiply "
         "native_dropout ne_ negative normal normal_ "
         "poisson polar _prelu_kernel random_ relu6_ rrelu_ rsub subtract threshold_ "
         "true_divide true_divide_ uniform_ "
         "where.self where.Scalar where.ScalarOther where.ScalarSelf xlogy_ zero zero_ "
         "special_digamma special_erf special_erfc special_erfinv special_exp2 special_expit "
         "special_expm1 special_gammainc special_gammaincc "
         "special_gammaln special_i0 special_log1p special_logit special_multigammaln special_ndtr "
         "special_polygamma special_psi special_round "
         "special_sinc special_xlogy "
         "elu_backward hardshrink_backward hardsigmoid_backward hardtanh_backward "
         "softplus_backward softshrink_backward",
         pointwise, "D", kElementwise},
        {"binary_cross_entropy binary_cross_entropy_with_logits hinge_embedding_loss huber_loss "
         "kl_div l1_loss margin_ranking_loss mse_loss "
         "poisson_nll_loss smooth_l1_loss soft_margin_loss allclose dist",
         pointwise, "D", kElementwise},
        {"eq ne lt le gt ge greater greater_equal less less_equal not_equal",
         pointwise,
         "D",
         {.handling = Handling::Aligned, .compares = true}},
        {"add.Tensor", accumulating<arithmetic<prim::add, true>>, "D", kElementwise},
        {"add_.Tensor", accumulating<in_place>, "D", kElementwise},
        {"sub.Tensor", arithmetic<prim::sub, false>, "D", kElementwise},
        {"mul.Tensor", arithmetic<prim::mul, true>, "D", kElementwise},
        {"div.Tensor", arithmetic<prim::div, false>, "D", kElementwise},
        {"dropout", dropout, "D", kElementwise},
        {"broadcast_tensors", broadcast_tensors, "D", kElementwise},
        {"equal", equal, "C", kComposite},
        {"is_same_size", is_same_size, "C", kQuery},
        {"bucketize.Tensor isin.Tensor_Tensor isin.Tensor_Scalar one_hot", lookup<0>, "D",
         kOnValues},
        {"embedding", lookup<1>, "D", kOnValues},
        {"embedding_renorm_", embedding_renorm, "D", kOnValues},
        {"prelu", decompose, "C", kComposite},
    },
    at::Tag::pointwise);

} // namespace
} // namespace jagged
