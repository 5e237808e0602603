#include "core/pairing.h"
#include "ops/jagged/attention.h"
#include "ops/jagged/rows.h"

namespace jagged {
namespace {

constexpr double kHidden = -std::numeric_limits<double>::infinity();

Tensor softmax_or_zeros(const Tensor& scores, const Raggedness& lines) {
  const Tensor blind = lines.spread(prim::amax(scores.detach(), lines.offsets(), 0) == kHidden);
  return prim::softmax(scores.masked_fill(blind, 0), lines.offsets()).masked_fill(blind, 0);
}

} // namespace

Tensor attend_unfused(const AttentionCall& call) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const at::ScalarType wide = at::toOpMathType(call.query.scalar_type());
  const RaggednessPtr queries = raggedness_over(call.query_offsets, call.query);
  const RaggednessPtr keys = raggedness_over(call.key_offsets, call.key);
  const PairingPtr pairs = Pairing::of(queries, keys);
  const auto for_each_head = [&](const Tensor& rows) {
    return cast(rows, wide).repeat_interleave_symint(call.query.sym_size(1) / rows.sym_size(1), 1);
  };

  Tensor scores = prim::pair_matmul(cast(call.query, wide) * call.scale, for_each_head(call.key),
                                    queries->offsets(), keys->offsets(), pairs->cells()->rows())
                      .t();
  if (call.key_bias) {
    scores = scores + pairs->spread_minor(call.key_bias->t());
  }
  if (call.pair_bias) {
    scores = scores + call.pair_bias->t();
  }
  if (call.left || call.right) {
    const Tensor place = call.align_end ? queries->positions() +
                                              queries->spread(keys->lengths() - queries->lengths())
                                        : queries->positions();
    const Tensor ahead =
        (pairs->spread_minor(keys->positions()) - pairs->spread_major(place)).unsqueeze(1);
    scores = call.left ? scores.masked_fill(ahead < -*call.left, kHidden) : scores;
    scores = call.right ? scores.masked_fill(ahead > *call.right, kHidden) : scores;
  }
  const Tensor weights =
      at::dropout(softmax_or_zeros(scores, *pairs->lines()), call.dropout_p, true);
  return cast(prim::pair_apply(weights.t(), for_each_head(call.value), queries->offsets(),
                               keys->offsets(), queries->rows(), false),
              call.query.scalar_type());
}

} // namespace jagged
