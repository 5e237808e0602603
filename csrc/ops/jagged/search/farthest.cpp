#include "core/layout/required_ops.h"
#include "ops/jagged/define.h"
#include "ops/jagged/reduce.h"
#include "ops/jagged/search/search.h"
#include "ops/jagged/search/sets.h"

namespace jagged {
namespace {

constexpr const char* kOp = "jagged::farthest";

// All the clouds take each step together.
Tensor by_steps(const PointSets& sets, const Sequences& picks, int64_t steps) {
  const Tensor &points = sets.rows(), &offsets = sets.offsets();
  const Tensor starts = starts_of(offsets), first_picks = starts_of(picks.offsets());
  const Tensor counts = picks.lengths();
  // The last place takes what a cloud that is done would write.
  const Tensor indices = offsets.new_empty({picks.total() + 1});
  const Tensor positions =
      iota(sets.total(), points.device()) - prim::broadcast(starts, offsets, sets.total());
  Tensor squares =
      points.new_zeros({sets.total()})
          .masked_fill(points.isfinite().all(1), std::numeric_limits<double>::infinity());
  Tensor pick = at::zeros_like(starts);
  for (int64_t step = 0; step < steps; ++step) {
    indices.index_put_({(first_picks + step).where(counts > step, picks.total())}, pick);
    const Tensor own = prim::broadcast(pick, offsets, sets.total());
    const Tensor rows = iota(sets.total(), points.device()) - positions + own;
    squares = squares.fmin((points - points.index_select(0, rows)).square().sum(1))
                  .masked_fill(positions == own, -1);
    pick = prim::argmax(squares, offsets, 0);
  }
  return indices.slice(0, 0, -1).clone();
}

Tensor farthest(const Backend& backend, const Tensor& points, const Tensor& offsets,
                const Tensor& pick_offsets, SymInt total) {
  const PointSets sets(backend, kOp, points, offsets);
  const Sequences picks(backend, kOp, pick_offsets, total, points);
  sets.require_same_batch(picks);
  Tensor indices = at::empty_symint({total}, points.options().dtype(at::kLong));
  if (is_complete(indices)) {
    return indices;
  }
  int64_t most = 0;
  for (int64_t i = 0; i < sets.count(); ++i) {
    TORCH_CHECK_VALUE(picks.length(i) <= sets.length(i), kOp,
                      ": count must not exceed a cloud's size, but it is ", picks.length(i),
                      " for cloud ", i, ", which has ", sets.length(i), " points");
    most = std::max(most, picks.length(i));
  }
  if (!sets.has_kernel()) {
    return by_steps(sets, picks, most);
  }
  kernels::cpu::search_kernels().farthest({kernel_dtype(sets.rows()), sets.width(),
                                           sets.for_kernel(), picks.host().data(),
                                           indices.data_ptr<int64_t>()});
  return indices;
}

} // namespace

std::vector<Definition> farthest_primitives() {
  return {define(prim::farthest,
                 "(Tensor points, Tensor offsets, Tensor pick_offsets, SymInt picks) -> Tensor",
                 farthest, {}, Trait::MayWait)};
}

} // namespace jagged
