// Products of matrices and vectors, which have no room for a batch that is shown.
#include "ops/aten/scope/hidden.h"

namespace jagged {
namespace {

// Whether the product is a linear layer on shared weights, which has a kernel of its own.
bool is_layer(Call& call, const Tensor& a, const Tensor& b, bool adds) {
  if (!is_jagged(a) || is_jagged(b)) {
    return false;
  }
  const Tensor bias = call.tensor();
  return !adds || (!is_jagged(bias) && bias.dim() == 1 && bias.sym_size(0) == b.sym_size(1) &&
                   bias.scalar_type() == b.scalar_type() && call["alpha"].toScalar().equal(1) &&
                   call["beta"].toScalar().equal(1));
}

// With three operands, the first is added to the product of the others.
template <int64_t kLeftRank, int64_t kRightRank>
Results product(Call& call) {
  const bool adds = call.find("beta") != nullptr;
  const Tensor a = call.tensor(adds ? 1 : 0), b = call.tensor(adds ? 2 : 1);
  needs(a.dim() == kLeftRank && b.dim() == kRightRank, call);
  if (kRightRank == 2 && is_layer(call, a, b, adds)) {
    return at::linear(a, b.t(), adds ? OptionalTensor(call.tensor()) : std::nullopt);
  }
  const Tensor result = a.matmul(b);
  if (!adds) {
    return result;
  }
  const at::Scalar alpha = call["alpha"].toScalar(), beta = call["beta"].toScalar();
  const Tensor scaled = alpha.equal(1) ? result : result * alpha;
  return beta.equal(0) ? scaled : at::add(scaled, cast(call.tensor(), result.scalar_type()), beta);
}

// The experts of a mixture. Each takes its rows from all the sequences at once.
Results grouped_product(Call& call) {
  const Tensor weights = call.tensor(1), ends = call.tensor("offs");
  needs(call.tensor().dim() == 2 && !is_jagged(weights) && weights.dim() == 3 && ends.defined() &&
            ends.dim() == 1 && is_number(ends.sym_size(0), weights.sym_size(0)) &&
            !call.tensor("bias").defined(),
        call);
  const Rows rows(call.tensor());
  const Tensor each = cast(batch_first(hidden(ends)), at::kLong).contiguous();
  // Shifted by where its sequence starts, every end of a group lies in one ascending vector.
  const Tensor all =
      (each.minimum(rows.lengths->lengths().unsqueeze(1)) + rows.lengths->starts().unsqueeze(1))
          .flatten();
  const Tensor owners = rows.lengths->spread(iota(each.size(0), each.device()));
  const Tensor groups =
      (at::searchsorted(all, iota(rows.values.sym_size(0), each.device()), false, true) -
       owners * each.size(1))
          .clamp_max(each.size(1));
  const Tensor order = groups.argsort(true, 0, false);
  call[0] = rows.values.index_select(0, order);
  call["offs"] = each.sum(0).to(ends.scalar_type());
  return rows.wrap(call.finish().tensor().index_select(0, order.argsort()));
}

const RuleTable kRules(kInScope, {
                                     {"mm. addmm.", product<2, 2>, "C", kOwn},
                                     {"mv addmv", product<2, 1>, "C", kOwn},
                                     {"dot", product<1, 1>, "C", kOwn},
                                     {"_grouped_mm", grouped_product, "D", kOwn},
                                 });

} // namespace
} // namespace jagged
