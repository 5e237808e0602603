// Ops that reduce, move or pad an outer level, or that may leave it alone.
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

Results batch_norm(Call& call, RuleFunction) {
  Level level = level_of(call);
  return level.dim() > 1 ? on_rows(call, std::move(level), kLayer) : as_boxes(call);
}

// The classes are in dim 1, and the outer level follows them.
Results classification(Call& call, RuleFunction) {
  const Tensor input = call.tensor(), target = call.tensor(1);
  if (!has_levels(input) || structure_of(input).first().dim != 2) {
    return as_boxes(call);
  }
  const RaggednessPtr lengths = structure_of(input).first().lengths;
  const int64_t dim = target.dim() == input.dim() ? 2 : 1;
  call[1] = Level(call.name(), {dim, lengths}, target.dim()).operand(target).squeeze(dim);
  const Tensor losses = call.on(rows_as_batch(input, 2).squeeze(2)).tensor();
  return losses.dim() == 0 ? losses : new_batch_as_rows(losses.unsqueeze(1), {1, lengths});
}

Results repeat(Call& call, RuleFunction) {
  Level level = level_of(call);
  const std::vector<SymInt> counts = call[1].toSymIntVector();
  const int64_t missing = level.rank() - std::ssize(counts);
  const auto stays = [&](int64_t d) { return d < missing || is_number(counts[d - missing], 1); };
  return missing >= 0 && stays(0) && stays(level.dim()) ? on_rows(call, std::move(level))
                                                        : as_boxes(call);
}

Results searchsorted(Call& call, RuleFunction) {
  return on_last(call, 1);
}

Results on_last(Call& call, int64_t count) {
  Level level = level_of(call);
  return level.dim() < level.rank() - count ? on_rows(call, std::move(level)) : as_boxes(call);
}

} // namespace jagged::lists
