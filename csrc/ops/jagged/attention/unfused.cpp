#include "ops/jagged/attention/unfused.h"

#include "core/layout/box.h"
#include "core/layout/required_ops.h"
#include "ops/jagged/matmul.h"
#include "ops/jagged/reduce.h"
#include "ops/jagged/rows.h"

namespace jagged {
namespace {

constexpr double kHidden = -std::numeric_limits<double>::infinity();

// Each key's distance from its query: (cells).
Tensor distances(const Box& pairs, bool align_end) {
  const Raggedness& queries = *pairs.side(0);
  const Raggedness& keys = *pairs.side(1);
  const Tensor place =
      align_end ? queries.positions() + queries.spread(keys.lengths() - queries.lengths())
                : queries.positions();
  return pairs.spread(keys.positions(), 0) - pairs.spread(place, 1);
}

// What kernels/common/score.h does to scaled products, on (cells, heads).
Tensor modified(Tensor scores, const AttentionCall& call, const Box& pairs) {
  const kernels::AttentionOptions& options = call.options;
  const AttentionCall::Tables& tables = call.tables;
  scores = options.softcap != 0 ? (scores / options.softcap).tanh() * options.softcap : scores;
  scores = tables.key_bias ? scores + pairs.spread(tables.key_bias->t(), 0) : scores;
  if (tables.pair_bias) {
    const Tensor bias = tables.pair_bias->t();
    scores = scores + (call.pair_starts
                           ? prim::take_ranges(bias, *call.pair_starts, pairs.cells()->offsets(),
                                               pairs.cells()->row_count(), false)
                           : bias);
  }
  if (!options.left && !options.right && !tables.alibi_slopes && !tables.relative_bias) {
    return scores;
  }
  const Tensor d = distances(pairs, options.align_end).unsqueeze(1);
  scores = tables.alibi_slopes ? scores - d.abs() * tables.alibi_slopes->t() : scores;
  if (tables.relative_bias) {
    const at::Scalar reach(tables.relative_bias->sym_size(1) / 2);
    const Tensor entries = (d.squeeze(1).clamp_max(reach) + reach).clamp_min(0);
    scores = scores + tables.relative_bias->t().index_select(0, entries);
  }
  scores = options.left ? scores.masked_fill(d < -*options.left, kHidden) : scores;
  return options.right ? scores.masked_fill(d > *options.right, kHidden) : scores;
}

// The weights, and the logsumexp of each of the `lines`.
prim::Two softmax(const Tensor& scores, const Raggedness& lines, const OptionalTensor& sinks) {
  Tensor row_max = prim::amax(scores.detach(), lines.offsets(), kHidden);
  row_max = sinks ? row_max.maximum(sinks->detach().t()) : row_max;
  row_max = row_max.masked_fill(row_max == kHidden, 0);
  const Tensor weights = (scores - lines.spread(row_max)).exp();
  Tensor row_sum = prim::sum(weights, lines.offsets(), std::nullopt);
  row_sum = sinks ? row_sum + (sinks->t() - row_max).exp() : row_sum;
  const Tensor blind = row_sum == 0;
  row_sum = row_sum.masked_fill(blind, 1);
  return {weights / lines.spread(row_sum), (row_max + row_sum.log()).masked_fill(blind, -kHidden)};
}

} // namespace

Attended attend_unfused(const AttentionCall& call) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const at::ScalarType wide = at::toOpMathType(call.query.scalar_type());
  const RaggednessPtr queries = raggedness_over(call.query_offsets, call.query);
  const RaggednessPtr keys = raggedness_over(call.key_offsets, call.key);
  const BoxPtr pairs = Box::of({queries, keys});
  const auto for_each_head = [&](const Tensor& rows) {
    return cast(rows, wide).repeat_interleave_symint(call.query.sym_size(1) / rows.sym_size(1), 1);
  };

  const Tensor products =
      prim::pair_matmul(cast(call.query, wide) * call.options.scale, for_each_head(call.key),
                        queries->offsets(), keys->offsets(), pairs->cells()->row_count());
  const Tensor scores = modified(products.t(), call, *pairs);
  const auto [weights, logsumexp] =
      call.options.silu ? prim::Two{at::silu(scores.masked_fill(scores == kHidden, 0)), Tensor()}
                        : softmax(scores, *pairs->lines(), call.tables.sinks);
  const Tensor output = prim::pair_apply(at::dropout(weights, call.options.dropout, true).t(),
                                         for_each_head(call.value), queries->offsets(),
                                         keys->offsets(), queries->row_count(), false);
  return {cast(output, call.query.scalar_type()), logsumexp};
}

} // namespace jagged
