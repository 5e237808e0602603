#include "core/tensor/levels.h"

#include "core/layout/ragged_size.h"

namespace jagged {
namespace {

// The values with their cells in the dim that `to` has for them.
Jagged restructured(const Jagged& x, Structure to) {
  return {to.dim == x.dim() ? x.values : x.values.transpose(x.dim() - 1, to.dim - 1),
          std::move(to)};
}

Jagged within(const Tensor& rows, const Axis& level, Jagged (*unwrapped)(const Tensor&)) {
  TORCH_INTERNAL_ASSERT(!is_jagged(rows) || position_of(rows).is_first());
  TORCH_CHECK(is_number(rows.sym_size(level.dim), 1) &&
                  expect(rows.sym_size(0).sym_eq(level.lengths->row_count())),
              "the lengths make ", level.lengths->row_count(), " rows in dim ", level.dim,
              ", but got a batch of shape ", rows.sym_sizes());
  if (!is_jagged(rows)) {
    return Jagged::from_rows(rows.squeeze(level.dim), {level.lengths, level.dim});
  }
  const Jagged x = unwrapped(rows);
  return restructured(x, x.structure.within(level));
}

// For each of the groups, the length that its sequences share. An empty group gets 0.
RaggednessPtr common_lengths(std::string_view op, const Axis& axis, const RaggednessPtr& groups) {
  const Raggedness& own = *axis.lengths;
  if (own.repeated() && own.groups()->known_same_lengths(*groups)) {
    return own.repeated();
  }
  const Tensor common =
      derived(own.lengths(), groups->offsets(), [](const Tensor& each, const Tensor& offsets) {
        return at::constant_pad_nd(each, {0, 1}).index_select(0, starts_of(offsets)) *
               (lengths_of(offsets) > 0);
      });
  const Tensor wanted = groups->spread(common);
  require(wanted == own.lengths(),
          c10::str(op, ": this has no meaning on lists of unequal length, and in dim ", axis.dim,
                   " list {} has length {0} where the first of its group has {1}. To work on "
                   "each inner list, use x.flatten(0, 1)"),
          {own.lengths(), wanted});
  return Raggedness::from_lengths(common);
}

} // namespace

Tensor rows_as_batch(const Tensor& x, int64_t dim) {
  const ReplayViews replay;
  const Structure& structure = structure_of(x);
  if (structure.has_one_ragged_dim()) {
    return unwrap_view(x).packed().rows().unsqueeze(dim);
  }
  if (structure.first().dim == dim) {
    const Jagged all = unwrap_view(x);
    return view_of(x, restructured(all, structure.without_first()));
  }
  TORCH_INTERNAL_ASSERT(!structure.has_levels());
  const Jagged all = unwrap(x).with_first(dim);
  return wrap(restructured(all, all.structure.without_first()));
}

Tensor batch_as_rows(const Tensor& rows, const Axis& level) {
  const ReplayViews replay;
  const Jagged view = within(rows, level, unwrap_view);
  return is_jagged(rows) ? view_of(rows, view) : wrap_view(view);
}

Tensor new_batch_as_rows(const Tensor& rows, const Axis& level) {
  return wrap(within(rows, level, unwrap));
}

Tensor as_box(std::string_view op, const Tensor& x) {
  if (!has_levels(x)) {
    return x;
  }
  const ReplayViews replay;
  const Axis level = structure_of(x).first();
  const Tensor inner = as_box(op, rows_as_batch(x, level.dim));
  const Jagged rows = unwrap_view(inner).packed();
  Axes axes{level};
  for (const Axis& axis : rows.structure.axes()) {
    axes.push_back({axis.dim, common_lengths(op, axis, level.lengths)});
  }
  return view_of(inner, restructured(rows, Structure::of(axes, {}, rows.raggedness().row_count())));
}

std::optional<Axis> outer_level_in(SymIntArrayRef sizes) {
  const auto* first = std::ranges::find_if(sizes, is_ragged);
  const auto* next = first == sizes.end() ? first : std::find_if(first + 1, sizes.end(), is_ragged);
  const RaggednessPtr groups = next == sizes.end() ? nullptr : groups_of(*next);
  if (!groups || !groups->known_same_lengths(*raggedness_of(*first, groups))) {
    return std::nullopt;
  }
  return Axis{first - sizes.begin(), groups};
}

} // namespace jagged
