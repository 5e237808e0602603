// Ops that reduce, move or pad an outer level.
#include "ops/aten/engine/lists.h"
#include "ops/aten/lists/rules.h"

namespace jagged::lists {

Results reduce(Call& call, RuleFunction) {
  const Tensor self = call.tensor();
  if (!has_levels(self)) {
    return as_boxes(call);
  }
  const Structure& structure = structure_of(self);
  const Dims dims = call.dims(self.dim());
  const auto is_named = [&](int64_t d) { return std::ranges::count(dims, d) > 0; };
  const int64_t level = structure.first().dim;
  if (dims.empty() || (is_named(0) && is_named(level))) {
    Results results = call.on(rows_as_batch(self, level));
    // For any and all, an empty list of dims means none.
    return std::move(results).map([&](const Tensor& result) {
      return is_jagged(result) ? new_batch_as_rows(result, structure.first()) : result;
    });
  }
  if (is_named(0) || !std::ranges::all_of(structure.stored_order(), is_named)) {
    return as_boxes(call);
  }
  return call.on(wrap({unwrap(self).values, {structure.cells(), structure.dim}}));
}

Results permute(Call& call, RuleFunction usual) {
  const Tensor x = call.tensor();
  Dims order(x.dim());
  std::iota(order.begin(), order.end(), 0);
  if (call.find("dims") != nullptr) {
    order = call.dims(x.dim(), "dims");
  } else {
    std::swap(order[call.dim(x.dim(), "dim0")], order[call.dim(x.dim(), "dim1")]);
  }
  const auto new_dim = [&](int64_t d) { return std::ranges::find(order, d) - order.begin(); };
  return new_dim(0) == 0 && structure_of(x).moved(new_dim).are_levels_in_order() ? usual(call)
                                                                                 : as_boxes(call);
}

Results to_padded(Call& call, RuleFunction) {
  const Tensor x = call.tensor();
  const Axis level = structure_of(x).first();
  Call inner = call;
  if (IValue& given = inner["output_size"]; !given.isNone()) {
    std::vector<SymInt> sizes = given.toSymIntVector();
    TORCH_CHECK(std::ssize(sizes) == x.dim(),
                "to_padded_tensor: output_size must have the tensor's ", x.dim(), " dims, but got ",
                SymIntArrayRef(sizes));
    sizes[0] = level.lengths->row_count();
    sizes[level.dim] = 1;
    given = SymIntArrayRef(sizes);
  }
  return call.on(new_batch_as_rows(inner.on(rows_as_batch(x, level.dim)).tensor(), level));
}

Results on_last(Call& call, int64_t count) {
  Level level = level_of(call);
  return level.dim() < level.rank() - count ? on_rows(call, std::move(level)) : as_boxes(call);
}

} // namespace jagged::lists
