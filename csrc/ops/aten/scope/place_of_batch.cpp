#include "ops/aten/scope/place_of_batch.h"

namespace jagged {
namespace {

// Nothing if the op drops the dim. A dim whose size is not 1 says that its way is unknown.
std::optional<int64_t> place_after(Call& call, const OpFacts& facts, int64_t dim, int64_t rank,
                                   int64_t new_rank) {
  if (facts.reordering != nullptr) {
    return facts.reordering(call, dim, rank);
  }
  const int64_t added = new_rank - rank;
  if (added == 0 || facts.adds_dims_in_front) {
    return dim + std::max<int64_t>(added, 0);
  }
  if (call.find("end_dim") != nullptr) {
    return dim > call.dim(rank, "end_dim") ? dim + added : dim;
  }
  const IValue* named = call.find("dim");
  if (named == nullptr || !(named->isInt() || named->isIntList())) {
    return dim;
  }
  if (added < 0) {
    const Dims dropped = call.dims(rank);
    return std::ranges::count(dropped, dim) > 0
               ? std::nullopt
               : std::optional(dim -
                               std::ranges::count_if(dropped, [&](int64_t d) { return d < dim; }));
  }
  const bool divides = call.find("sizes") != nullptr;
  return named->isInt() && call.dim(divides ? rank : new_rank) + (divides ? 1 : 0) <= dim
             ? dim + added
             : dim;
}

} // namespace

void follow_batch(Scope& scope, Call& call, const OpFacts& facts, const Lead& lead,
                  const Results& results) {
  for (size_t i = 0; i < results.size(); ++i) {
    visit_tensors(results[i], [&](const Tensor& result) {
      if (result.is_same(lead.operand) || (result.is_nested() && !is_jagged(result))) {
        return;
      }
      scope.set_place_of_batch(
          result, !lead.place ? std::nullopt
                  : facts.gives_states && i > 0
                      ? 1
                      : place_after(call, facts, *lead.place, lead.operand.dim(), result.dim()));
    });
  }
}

} // namespace jagged
