#include "ops/aten/scope/place_of_batch.h"

namespace jagged {
namespace {

bool is_one(const SymInt& size) {
  return !size.is_heap_allocated() && size.as_int_unchecked() == 1;
}

int64_t place_after(Call& call, const OpFacts& facts, int64_t dim, int64_t rank, int64_t new_rank) {
  if (facts.reordering != nullptr) {
    return facts.reordering(call, dim, rank);
  }
  const int64_t added = new_rank - rank;
  if (added == 0 || facts.adds_dims_in_front) {
    return dim + added;
  }
  if (call.find("end_dim") != nullptr) {
    return dim > call.dim(rank, "end_dim") ? dim + added : dim;
  }
  const IValue* named = call.find("dim");
  if (named == nullptr || !(named->isInt() || named->isIntList())) {
    return dim;
  }
  if (added < 0) {
    return dim - std::ranges::count_if(call.dims(rank), [&](int64_t d) { return d < dim; });
  }
  const bool divides = call.find("sizes") != nullptr;
  return named->isInt() && call.dim(divides ? rank : new_rank) + (divides ? 1 : 0) <= dim
             ? dim + added
             : dim;
}

} // namespace

void follow_batch(Scope& scope, Call& call, const OpFacts& facts, const Tensor& operand,
                  const Results& results) {
  for (size_t i = 0; i < results.size(); ++i) {
    visit_tensors(results[i], [&](const Tensor& result) {
      if (result.is_same(operand) || (result.is_nested() && !is_jagged(result))) {
        return;
      }
      const SymIntArrayRef sizes =
          is_jagged(result) ? impl_of(result).values().sym_sizes() : result.sym_sizes();
      if (std::ranges::count_if(sizes, is_one) < 2) {
        return;
      }
      if (const auto dim = scope.place_of_batch(operand)) {
        const int64_t place = facts.gives_states && i > 0
                                  ? 1
                                  : place_after(call, facts, *dim, operand.dim(), result.dim());
        if (place >= 0) {
          scope.set_place_of_batch(result, place);
        }
      }
    });
  }
}

} // namespace jagged
