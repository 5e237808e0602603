// Ops that would sum, count or compare over the whole batch, and here do so for each sequence.
#include "ops/aten/scope/hidden.h"

#include <ATen/core/Reduction.h>

namespace jagged {
namespace {

int64_t take_reduction(Call& call) {
  return std::exchange(call["reduction"], at::Reduction::None).toInt();
}

Tensor reduced(const Tensor& losses, int64_t reduction) {
  return reduction == at::Reduction::None  ? losses
         : reduction == at::Reduction::Sum ? losses.sum()
                                           : losses.mean();
}

Results elementwise_loss(Call& call) {
  const int64_t reduction = take_reduction(call);
  // Some of the dense ops broadcast neither way.
  std::vector<Tensor> operands;
  call.for_each_tensor([&](const Tensor& x) { operands.push_back(hidden(x)); });
  operands = at::broadcast_tensors(operands);
  call.map_tensors([next = operands.begin()](const Tensor&) mutable { return *next++; });
  return reduced(run_usual_rule(call).tensor(), reduction);
}

Results classification(Call& call) {
  const Tensor input = call.tensor(), target = call.tensor(1), weight = call.tensor("weight");
  const SymInt ignored = call["ignore_index"].toSymInt();
  const bool has_shares = target.is_floating_point();
  needs(input.dim() > 0 && target.dim() == input.dim() - (has_shares ? 0 : 1) && !is_jagged(weight),
        call);
  const int64_t reduction = take_reduction(call), dim = input.dim() > 1 ? 1 : 0;
  SymShape shape = concat({}, input.sym_sizes());
  shape.erase(shape.begin() + dim);
  needs(same_sizes(target.sym_sizes(), has_shares ? input.sym_sizes() : SymIntArrayRef(shape)),
        call);
  Tensor losses;
  if (is_ragged(input.sym_size(dim))) {
    call[0] = dim == 0 ? batch_first(input) : with_batch_in(input, 0);
    call[1] = dim == 0 ? batch_first(hidden(target)) : with_batch_in(target, 0);
    losses = call.finish().tensor();
    losses = dim == 0 ? as_uniform(losses) : with_batch_of_one(losses);
  } else {
    needs(!is_ragged(ignored), call);
    const auto as_rows = [&](const Tensor& x) {
      return x.movedim(dim, -1).reshape_symint({-1, input.sym_size(dim)});
    };
    const Rows samples(as_rows(input));
    call[0] = samples.values;
    call[1] = samples.of(has_shares ? as_rows(target) : target.flatten());
    losses = samples.wrap(call.finish().tensor());
    losses = reduction == at::Reduction::None ? losses.reshape_symint(shape) : losses;
  }
  if (has_shares || reduction != at::Reduction::Mean) {
    return reduced(losses, reduction);
  }
  const Tensor counts = target != size_as_tensor(ignored, input.device());
  return losses.sum() / (weight.defined() ? weight.take(target * counts) * counts : counts).sum();
}

Tensor count_in_bins(int64_t bins, const Tensor& places, const Tensor& amounts) {
  return amounts.new_zeros({bins}).scatter_add(0, hidden(places), hidden(amounts));
}

Results histc(Call& call) {
  const Tensor x = call.tensor().detach().flatten();
  const int64_t bins = call["bins"].toInt();
  const double low = call["min"].toScalar().toDouble(), high = call["max"].toScalar().toDouble();
  needs(bins > 0 && low < high && std::isfinite(high - low) && x.itemsize() >= 4 &&
            (x.is_floating_point() || !x.is_cpu()),
        call);
  const Tensor numbers = x.is_floating_point() ? x : x.to(at::kDouble);
  const Tensor is_inside = (numbers >= low).logical_and(numbers <= high);
  const Tensor places = ((at::where(is_inside, numbers, low) - low) * bins / (high - low))
                            .to(at::kLong)
                            .clamp_max(bins - 1);
  return cast(count_in_bins(bins, places, is_inside.to(at::kLong)), x.scalar_type());
}

// The result has one size if no number reaches `minlength`. Otherwise the scatter raises.
Results bincount(Call& call) {
  const Tensor x = call.tensor(), weights = call.tensor("weights");
  const SymInt bins = call["minlength"].toSymInt();
  needs(
      x.dim() == 1 && at::isIntegralType(x.scalar_type(), false) && !is_ragged(bins) && bins > 0 &&
          (!weights.defined() ||
           (weights.scalar_type() == at::kFloat && same_sizes(weights.sym_sizes(), x.sym_sizes()))),
      call);
  const Tensor places = cast(x, at::kLong);
  needs(Rows((places >= 0).logical_and(places < at::Scalar(bins))).values.all().item<bool>(), call);
  return count_in_bins(bins.expect_int(), places,
                       weights.defined() ? weights.detach() : at::ones_like(places));
}

template <bool kConsecutive>
Results unique(Call& call) {
  const Tensor x = call.tensor();
  const bool has_dim = call.get<int64_t>("dim").has_value();
  needs(!has_dim || call.dim(x.dim()) == 0, call);
  const Rows rows(has_dim ? x : x.flatten());
  const Tensor batch = wrap({rows.values, {rows.lengths}});
  const auto [items, inverse, counts] = kConsecutive
                                            ? at::unique_dim_consecutive(batch, 1, true, true)
                                            : at::unique_dim(batch, 1, true, true, true);
  const Tensor places = rows.wrap(unwrap(inverse).values);
  Results results(with_batch_at(items, BatchPosition::hidden()),
                  has_dim ? places : places.reshape_symint(x.sym_sizes()));
  results.emplace_back(with_batch_at(counts, BatchPosition::hidden()));
  return results;
}

// What holds for the whole batch holds for each sequence. If it does not, each must be asked.
Results holds_for_all(Call& call) {
  const Call given = call;
  Results results = run_usual_rule(call);
  needs(results[0].toBool(), given);
  return results;
}

const RuleTable kRules(
    kInScope,
    {
        {"binary_cross_entropy binary_cross_entropy_with_logits hinge_embedding_loss huber_loss "
         "kl_div l1_loss margin_ranking_loss mse_loss poisson_nll_loss smooth_l1_loss "
         "soft_margin_loss",
         elementwise_loss, "C", kOwn},
        {"cross_entropy_loss nll_loss_nd nll_loss", classification, "D", kOwn},
        {"histc", histc, "C", kOwn},
        {"bincount", bincount, "C", kOwn},
        {"_unique2 unique_dim", unique<false>, "D", kOwn},
        {"unique_consecutive unique_dim_consecutive", unique<true>, "D", kOwn},
        {"allclose equal is_same_size", holds_for_all, "C", kOwn},
    });

} // namespace
} // namespace jagged
