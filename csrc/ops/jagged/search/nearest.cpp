#include "ops/jagged/define.h"
#include "ops/jagged/rows.h"
#include "ops/jagged/search/search.h"
#include "ops/jagged/search/sets.h"

namespace jagged {
namespace {

constexpr const char* kOp = "jagged::nearest";
constexpr double kInfinity = std::numeric_limits<double>::infinity();

// For one cloud. Stable sorts merge each tile into the results, so ties go to the lower index.
void by_tiles(const Tensor& query, const Tensor& points, double radius, const Tensor& distances,
              const Tensor& indices) {
  const int64_t k = distances.size(1);
  const int64_t across = std::min(points.size(0), std::max<int64_t>(k, 16384));
  const int64_t down = std::max<int64_t>(kTileOfPairs / (across + k), 1);
  for (int64_t q = 0; q < query.size(0); q += down) {
    const Tensor best = distances.slice(0, q, q + down), chosen = indices.slice(0, q, q + down);
    for (int64_t p = 0; p < points.size(0); p += across) {
      Tensor tile = at::cdist(query.slice(0, q, q + down), points.slice(0, p, p + across), 2,
                              /*by differences*/ 2);
      tile = tile.where(tile <= radius, kInfinity);
      const auto [sorted, order] = at::cat({best, tile}, 1).sort(/*stable=*/true, 1, false);
      const Tensor first = order.narrow(1, 0, k);
      chosen.copy_(at::where(first < k, chosen.gather(1, first.clamp_max(k - 1)), first + (p - k)));
      best.copy_(sorted.narrow(1, 0, k));
    }
  }
}

prim::Two nearest(const Backend& backend, const Tensor& query, const Tensor& points,
                  const Tensor& query_offsets, const Tensor& point_offsets, int64_t k,
                  std::optional<double> given_radius) {
  const PointSets ours(backend, kOp, query, query_offsets);
  const PointSets theirs(backend, kOp, points, point_offsets);
  theirs.require_like("points", ours);
  ours.require_same_batch(theirs);
  const double radius = given_radius.value_or(kInfinity);
  TORCH_CHECK_VALUE(k >= 0, kOp, ": k must not be negative, but got ", k);
  TORCH_CHECK_VALUE(radius >= 0, kOp, ": radius must be 0 or more, but got ", radius);
  const SymShape shape{query.sym_size(0), k};
  const Tensor indices = at::full_symint(shape, -1, query.options().dtype(at::kLong));
  const Tensor distances = at::full_symint(
      shape, kInfinity, query.options().dtype(at::toOpMathType(query.scalar_type())));
  if (!is_complete(indices) && ours.has_kernel()) {
    kernels::cpu::search_kernels().nearest({kernel_dtype(distances), ours.width(),
                                            ours.for_kernel(), theirs.for_kernel(), k, radius,
                                            distances.data_ptr(), indices.data_ptr<int64_t>()});
  } else if (!is_complete(indices)) {
    const c10::impl::ExcludeDispatchKeyGuard keeps_dtype(c10::autocast_dispatch_keyset);
    for (int64_t i = 0; i < ours.count(); ++i) {
      by_tiles(ours.slice(ours.rows(), i), theirs.slice(theirs.rows(), i), radius,
               ours.slice(distances, i), ours.slice(indices, i));
    }
  }
  return {cast(distances, query.scalar_type()), indices};
}

// A few neighbours at a time, so that it holds little more than the inputs do.
Gradients derivative(const Recorded& r) {
  const at::ScalarType wide = at::toOpMathType(r[0].scalar_type());
  const Tensor query = cast(r[0], wide), &distances = r.results[0], &indices = r.results[1];
  // The extra row stands for a missing neighbour.
  const Tensor points = at::constant_pad_nd(cast(r[1], wide), {0, 0, 0, 1});
  const Tensor starts = raggedness_over(r[2], query)->spread(cast(starts_of(r[3]), at::kLong));
  const Tensor counts = (indices >= 0).logical_and(distances > 0);
  const Tensor rows = (indices + starts.unsqueeze(1)).where(counts, at::Scalar(r.shapes[1][0]));
  const Tensor factors =
      cast(r.grad, wide).where(counts, 0) / cast(distances, wide).where(counts, 1);
  const int64_t k = r.arguments[4].toInt();
  const int64_t step = std::max<int64_t>(
      32 / std::max<int64_t>(query.sym_size(1).guard_int(__FILE__, __LINE__), 1), 1);
  Tensor of_query = at::zeros_like(query), of_points = at::zeros_like(points);
  for (int64_t first = 0; first < k; first += step) {
    const auto part = [&](const Tensor& all) { return all.slice(1, first, first + step); };
    const Tensor own = part(rows).flatten();
    const Tensor others = points.index_select(0, own).unflatten_symint(0, part(rows).sym_sizes());
    const Tensor pulls = (query.unsqueeze(1) - others).where(part(counts).unsqueeze(2), 0) *
                         part(factors).unsqueeze(2);
    of_query = r.wanted[0] ? of_query + pulls.sum(1) : of_query;
    of_points = r.wanted[1] ? of_points.index_add(0, own, pulls.flatten(0, 1)) : of_points;
  }
  return {cast(of_query, r[0].scalar_type()), cast(-of_points.slice(0, 0, -1), r[1].scalar_type())};
}

} // namespace

std::vector<Definition> nearest_primitives() {
  return {define(prim::nearest,
                 "(Tensor query, Tensor points, Tensor query_offsets, Tensor point_offsets, int k, "
                 "float? radius=None) -> (Tensor, Tensor)",
                 nearest, {derivative, Keep::Both}, Trait::MayWait)};
}

} // namespace jagged
