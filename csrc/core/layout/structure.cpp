#include "core/layout/structure.h"

namespace jagged {
namespace {

Structure nested(Axes axes, int64_t depth, BatchPosition batch, std::optional<SymInt> cells) {
  for (int64_t i = 1; depth > 0 && i < std::ssize(axes); ++i) {
    axes[i].lengths = axes[i].lengths->in_groups(axes[std::min(i, depth) - 1].lengths);
  }
  Structure result = Structure::of(Axes(axes.begin() + depth, axes.end()), batch, std::move(cells));
  result.outer.assign(axes.begin(), axes.begin() + depth);
  return result;
}

} // namespace

void check_ragged_count(std::string_view op, size_t count) {
  TORCH_CHECK(count <= kMostRaggedDims, op, ": a jagged tensor has at most ", kMostRaggedDims,
              " ragged dims, but this would have ", count);
}

Structure Structure::of(const BoxPtr& box, at::IntArrayRef dims, BatchPosition batch) {
  return {box->cells(),
          dims[0],
          dims.size() > 1 ? box : nullptr,
          {dims.begin() + 1, dims.end()},
          batch};
}

Structure Structure::of(const Axes& axes, BatchPosition batch, std::optional<SymInt> cells) {
  if (axes.size() == 1) {
    return {.raggedness = axes[0].lengths, .dim = axes[0].dim, .batch = batch};
  }
  check_ragged_count("making a jagged tensor", axes.size());
  Sides sides;
  Dims dims;
  for (const Axis& axis : axes) {
    sides.push_back(axis.lengths);
    dims.push_back(axis.dim);
  }
  return of(Box::of(std::move(sides), std::move(cells)), dims, batch);
}

Structure Structure::from(const Form& form, at::TensorList tensors, const SymInt& rows) {
  const int64_t count = std::ssize(form.dims);
  Axes axes;
  for (int64_t i = 0; i < count; ++i) {
    const std::optional<SymInt> own = i < form.depth            ? tensors[i + 1].sym_size(0) - 1
                                      : count == form.depth + 1 ? std::optional(rows)
                                                                : std::nullopt;
    const bool has_holes = i + 1 == count && std::ssize(tensors) > count;
    axes.push_back({form.dims[i], has_holes
                                      ? Raggedness::with_holes(tensors[i], tensors[count], rows,
                                                               std::ssize(tensors) > count + 1)
                                      : Raggedness::from_offsets(tensors[i], own)});
  }
  return nested(std::move(axes), form.depth, form.batch, rows);
}

Axes Structure::axes() const {
  Axes all(outer.begin(), outer.end());
  all.push_back({dim, box ? box->side(0) : raggedness});
  for (size_t i = 0; i < minor_dims.size(); ++i) {
    all.push_back({minor_dims[i], box->side(i + 1)});
  }
  return all;
}

Dims Structure::stored_order() const {
  Dims dims;
  std::ranges::transform(outer, std::back_inserter(dims), &Axis::dim);
  dims.push_back(dim);
  dims.append(minor_dims.begin(), minor_dims.end());
  return dims;
}

Dims Structure::ragged_dims() const {
  Dims dims = stored_order();
  std::ranges::sort(dims);
  return dims;
}

const RaggednessPtr& Structure::along(int64_t d) const {
  if (const auto level = std::ranges::find(outer, d, &Axis::dim); level != outer.end()) {
    return level->lengths;
  }
  TORCH_INTERNAL_ASSERT(!box || is_ragged(d));
  return !box ? raggedness
              : box->side(d == dim ? 0 : std::ranges::find(minor_dims, d) - minor_dims.begin() + 1);
}

RaggednessPtr Structure::cells() const {
  RaggednessPtr all = raggedness->packed();
  for (auto level = outer.rbegin(); level != outer.rend(); ++level) {
    all = all->joined(*level->lengths);
  }
  return all;
}

Structure Structure::with(RaggednessPtr other) const {
  return {has_levels() ? other->in_groups(outer.back().lengths) : std::move(other),
          dim,
          nullptr,
          {},
          batch,
          outer};
}

Structure Structure::leading() const {
  Dims dims = stored_order();
  dims.pop_back();
  return of(box->leading(), dims, batch);
}

Structure Structure::without_first() const {
  if (!has_levels()) {
    return of(box->rows(), at::IntArrayRef(minor_dims.data(), minor_dims.size()));
  }
  Structure inner = *this;
  inner.outer.erase(inner.outer.begin());
  return inner;
}

Structure Structure::within(const Axis& level) const {
  Axes all = axes();
  check_ragged_count("making a jagged tensor", all.size() + 1);
  const auto is_grouped = [&](const Axis& axis) {
    return axis.lengths->groups() && axis.lengths->groups()->known_same_lengths(*level.lengths);
  };
  const auto repeats = [&](const Axis& axis) {
    return axis.lengths->repeated() && is_grouped(axis);
  };
  if (!has_levels() && std::ranges::all_of(all, repeats)) {
    for (Axis& axis : all) {
      axis.lengths = axis.lengths->repeated();
    }
    all.insert(all.begin(), level);
    return of(all, {}, raggedness->row_count());
  }
  if (std::ranges::all_of(std::span(all.data(), has_levels() ? 1 : all.size()), is_grouped)) {
    Structure result = *this;
    result.outer.insert(result.outer.begin(), level);
    return result;
  }
  all.insert(all.begin(), level);
  return nested(std::move(all), std::ssize(outer) + 1, {},
                box ? std::optional(raggedness->row_count()) : std::nullopt);
}

Structure Structure::map(c10::function_ref<RaggednessPtr(const RaggednessPtr&)> change) const {
  Axes all = axes();
  for (Axis& axis : all) {
    axis.lengths = change(axis.lengths);
  }
  return nested(std::move(all), std::ssize(outer), batch, std::nullopt);
}

bool Structure::are_levels_in_order() const {
  const Dims stored = stored_order();
  return batch.is_first() &&
         std::equal(stored.begin(), stored.begin() + outer.size(), ragged_dims().begin());
}

std::vector<Tensor> Structure::tensors() const {
  std::vector<Tensor> all;
  for (const Axis& axis : axes()) {
    all.push_back(axis.lengths->offsets());
  }
  if (raggedness->has_holes()) {
    all.push_back(raggedness->lengths());
  }
  if (raggedness->is_slice()) {
    all.push_back(raggedness->offsets());
  }
  return all;
}

} // namespace jagged
