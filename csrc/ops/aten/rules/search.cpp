// nearest, farthest and maxsim on batches, each of which may be jagged or dense.
#include "ops/jagged/search/search.h"

#include "core/tracing/untraced_op.h"
#include "ops/aten/helpers/broadcast.h"

namespace jagged {
namespace {

Jagged clouds_of(const char* op, const char* name, const Tensor& x, const SymInt& batch) {
  TORCH_CHECK_VALUE(x.dim() == 3 && !is_ragged(x.sym_size(2)), op, ": ", name,
                    " must have shape (batch, j, features), but got ", x.sym_sizes());
  return make_ragged(op, x, 1, batch);
}

SymInt batch_of(const Tensor& a, const Tensor& b) {
  const Tensor& x = !is_jagged(a) && (is_jagged(b) || is_number(a.sym_size(0), 1)) ? b : a;
  return x.dim() > 0 ? x.sym_size(0) : 1;
}

// The rows as a batch of the same kind as `like`.
Tensor as_batch(const Tensor& rows, const Jagged& own, const Tensor& like) {
  return is_jagged(like) ? wrap({rows, own.structure})
                         : rows.unflatten_symint(0, {own.batch(), like.sym_size(1)});
}

prim::Two nearest(const Tensor& query, const Tensor& points, int64_t k,
                  std::optional<double> radius) {
  const SymInt batch = query.dim() > 0 ? batch_of(query, points) : 1;
  const Jagged ours = clouds_of("nearest", "query", query, batch);
  const Jagged theirs =
      points.is_same(query) ? ours : clouds_of("nearest", "points", points, batch);
  const auto [distances, indices] =
      prim::nearest(ours.values, theirs.values, ours.offsets(), theirs.offsets(), k, radius);
  return {as_batch(distances, ours, query), as_batch(indices, ours, query)};
}

// `picks` gives only the result's shape.
Tensor farthest(const Tensor& points, const Tensor& picks) {
  TORCH_CHECK_VALUE(picks.dim() == 2, "farthest: expected picks of shape (batch, count), but got ",
                    picks.sym_sizes());
  const SymInt batch = batch_of(picks, points);
  const Jagged clouds = clouds_of("farthest", "points", points, batch);
  const Jagged own = make_ragged("farthest", picks, 1, batch);
  return as_batch(
      prim::farthest(clouds.values, clouds.offsets(), own.offsets(), own.values.sym_size(0)), own,
      picks);
}

Tensor maxsim(const Tensor& queries, const Tensor& documents) {
  const auto sets_of = [](const char* name, const Tensor& x) {
    return clouds_of("maxsim", name, x, x.dim() > 0 ? x.sym_size(0) : 1);
  };
  const Jagged ours = sets_of("queries", queries), theirs = sets_of("documents", documents);
  return prim::maxsim(ours.values, theirs.values, ours.offsets(), theirs.offsets());
}

Results nearest_rule(Call& call) {
  const auto [distances, indices] =
      nearest(call.tensor(), call.tensor(1), call["k"].toInt(), call.get<double>("radius"));
  return {distances, indices};
}

template <Tensor (*kFunction)(const Tensor&, const Tensor&)>
Results on_two(Call& call) {
  return kFunction(call.tensor(), call.tensor(1));
}

constexpr Facts kOnClouds{.handling = Handling::Layer, .broadcasts = true};

const RuleTable kRules("Searches", {
                                       {"jagged::_nearest", nearest_rule, "K", kOnClouds},
                                       {"jagged::_farthest", on_two<farthest>, "K", kOnClouds},
                                       {"jagged::_maxsim", on_two<maxsim>, "K", kAcrossBatch},
                                   });

} // namespace

TORCH_LIBRARY_FRAGMENT(jagged, m) {
  define_decomposed(
      m, "_nearest(Tensor query, Tensor points, int k, float? radius) -> (Tensor, Tensor)",
      nearest);
  define_decomposed(m, "_farthest(Tensor points, Tensor picks) -> Tensor", farthest);
  define_decomposed(m, "_maxsim(Tensor queries, Tensor documents) -> Tensor", maxsim);
}

} // namespace jagged
