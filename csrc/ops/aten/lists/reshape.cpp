// Reshapes that make the rows of a ragged dim a batch, or a batch the rows of a ragged dim.
#include "ops/aten/engine/level.h"
#include "ops/aten/engine/write.h"
#include "ops/aten/lists/rules.h"

#include <ranges>

namespace jagged::lists {
namespace {

constexpr const char* kOp = "reshape";

bool is_size_of(const SymInt& size, const RaggednessPtr& lengths) {
  return lengths && is_ragged(size) && raggedness_of(size, lengths)->known_same_lengths(*lengths);
}

// Whether the sizes after the first leave room for lists of unequal length.
bool keeps_lists(SymIntArrayRef sizes) {
  return std::ranges::any_of(
      sizes.slice(1), [](const SymInt& size) { return is_ragged(size) || is_number(size, -1); });
}

RaggednessPtr elements_of_each(const Tensor& x) {
  const Structure structure = structure_of(x).packed();
  SymShape sizes = concat({}, impl_of(x).values().sym_sizes());
  sizes[structure.dim - 1] = 1;
  return structure.cells()->scaled(product(sizes));
}

// The size of x that this one is, or that repeats it for each row.
std::optional<SymInt> own_size(const Tensor& x, const SymInt& size) {
  for (const Axis& axis : is_jagged(x) && is_ragged(size) ? structure_of(x).axes() : Axes()) {
    if (is_size_of(size, axis.lengths)) {
      return size;
    }
    if (is_size_of(size, axis.lengths->repeated())) {
      return ragged_size(axis.lengths);
    }
  }
  return std::nullopt;
}

// The sizes after the first, for a tensor whose batch is the level's rows.
SymShape inner_sizes(const Tensor& rows, Level& level, SymIntArrayRef sizes) {
  SymShape inner;
  for (const SymInt& size : sizes) {
    const std::optional<SymInt> own = own_size(rows, size);
    inner.push_back(own ? *own : level.size(size));
  }
  return inner;
}

// The level in dim 1 of the sizes, if the sequences of x are its rows.
std::optional<Axis> level_to_make(const Tensor& x, SymIntArrayRef sizes) {
  if (!is_jagged(x)) {
    return outer_level_in(sizes);
  }
  const Structure& structure = structure_of(x);
  const RaggednessPtr own = structure.first().lengths;
  const bool gains_one =
      std::ranges::count_if(sizes, is_ragged) > std::ssize(structure.stored_order());
  if (sizes.size() < 3 || is_ragged(sizes[0]) || !is_ragged(sizes[1])) {
    return std::nullopt;
  }
  if (is_size_of(sizes[1], own->groups()) && (gains_one || !is_size_of(sizes[1], own))) {
    return Axis{1, own->groups()};
  }
  const RaggednessPtr level = gains_one ? raggedness_of(sizes[1])->packed() : nullptr;
  const bool has_its_rows =
      level && (outer_level_in(sizes) || (!known_equal(level->batch(), own->batch()) &&
                                          is_number(sizes[0], level->batch()) &&
                                          known_equal(level->row_count(), own->batch())));
  return has_its_rows ? std::optional(Axis{1, level}) : std::nullopt;
}

Tensor into_level(const Tensor& rows, const Axis& axis, SymIntArrayRef sizes, bool must_view,
                  Reshape reshape) {
  TORCH_CHECK_NOT_IMPLEMENTED(axis.dim == 1, kOp,
                              ": an outer level must come right after the "
                              "batch, but got sizes ",
                              sizes);
  Level level(kOp, axis, std::ssize(sizes));
  const SymShape inner =
      concat({level.sizes(sizes.slice(0, 2))[0]}, inner_sizes(rows, level, sizes.slice(2)));
  Tensor result = batch_as_rows(reshape(rows, inner, must_view).unsqueeze(1), level.axis());
  if (is_jagged(rows) && !known_equal(rows.sym_size(0), level.lengths()->row_count()) &&
      known_equal(rows.sym_size(0), level.lengths()->batch())) { // they are the whole sequences
    elements_of_each(rows)->require_same_lengths("reshape: each sequence must keep its elements",
                                                 *elements_of_each(result));
  }
  return result;
}

// x.flatten(1, 2), where dim 1 is an outer level.
Tensor with_level_merged(const Tensor& x) {
  const Structure& structure = structure_of(x);
  const RaggednessPtr& level = structure.outer[0].lengths;
  const RaggednessPtr counts = structure.is_ragged(2) ? structure.along(2)->packed()->joined(*level)
                                                      : level->scaled(x.sym_size(2));
  return batch_as_rows(rows_as_batch(x, 1).squeeze(1).flatten(0, 1).unsqueeze(1), {1, counts});
}

Tensor out_of_level(const Tensor& x, SymIntArrayRef sizes, bool must_view, Reshape reshape) {
  const Tensor rows = rows_as_batch(x, 1).squeeze(1);
  if (sizes.empty()) {
    return reshape(rows, sizes, must_view);
  }
  Level level(kOp, {1, structure_of(x).along(1)}, x.dim());
  const bool is_for_rows = keeps_lists(sizes) && is_ragged(sizes[0]);
  SymInt count = sizes[0];
  if (is_ragged(count)) { // as in batch * j
    const Tensor given = values_of(count),
                 wanted = level.lengths()->lengths() * at::Scalar(x.sym_size(0));
    count = raggedness_of(count)->packed()->row_count() / x.sym_size(0).max(1);
    if (is_for_rows && known_equal(given.sym_size(0), wanted.sym_size(0))) {
      require(given.remainder(wanted.clamp_min(1)) == 0,
              "reshape: a ragged first size must be a multiple of batch * j, but is {0} where that "
              "is {1}",
              {given, wanted});
    }
  }
  return reshape(rows, concat({count}, inner_sizes(rows, level, sizes.slice(1))), must_view);
}

Tensor from_lists(const Tensor& x, SymIntArrayRef sizes, bool must_view, Reshape reshape) {
  Level level(kOp, structure_of(x).first(), x.dim());
  const auto is_inner = [&](const SymInt& size) {
    return is_ragged(size) && level.holds(groups_of(size));
  };
  const bool has_inner_size = std::ranges::any_of(sizes, is_inner);
  bool keeps_level = std::ssize(sizes) > level.dim();
  for (int64_t d = 0; keeps_level && d <= level.dim(); ++d) {
    keeps_level = is_number(sizes[d], -1) ? has_inner_size || d < level.dim()
                  : d < level.dim() ? is_number(sizes[d], x.sym_size(d))
                                    : !is_inner(sizes[d]) && is_size_of(sizes[d], level.lengths());
  }
  if (keeps_level) {
    const Tensor rows = rows_as_batch(x, level.dim());
    const SymShape inner = concat(rows.sym_sizes().slice(0, level.dim()),
                                  inner_sizes(rows, level, sizes.slice(level.dim() + 1)));
    return batch_as_rows(
        reshape(rows.squeeze(level.dim()), inner, must_view).unsqueeze(level.dim()), level.axis());
  }
  if (level.dim() != 1) {
    return reshape(as_box(kOp, x), sizes, must_view);
  }
  if (sizes.size() > 1 && is_number(sizes[0], x.sym_size(0)) && !has_inner_size) {
    return reshape(with_level_merged(x), sizes, must_view);
  }
  Tensor result = out_of_level(x, sizes, must_view, reshape);
  // With as many inner lists as sequences, the same sizes would keep the sequences.
  TORCH_CHECK(!is_jagged(result) || any_ragged(sizes), kOp, ": sizes ", sizes,
              " do not say whether the sequences of shape ", x.sym_sizes(),
              " or their inner lists become the batch. For the inner lists, use x.flatten(0, 1)");
  return result;
}

// As in z.reshape(batch * j, j, -1): the later sizes name each ragged dim of the box but dim 1.
bool takes_rows_of_box(const Tensor& x, SymIntArrayRef sizes) {
  const Structure& structure = structure_of(x);
  if (!structure.box || !structure.is_ragged(1) || sizes.empty() || !keeps_lists(sizes)) {
    return false;
  }
  if (is_ragged(sizes[0]) || !is_number(sizes[0], -1)) {
    return is_ragged(sizes[0]);
  }
  const Dims dims = structure.ragged_dims();
  return std::ranges::equal(
      sizes | std::views::filter(is_ragged), at::IntArrayRef(dims).slice(1),
      [&](const SymInt& size, int64_t d) { return is_size_of(size, structure.along(d)); });
}

std::optional<Tensor> across_levels(const Tensor& x, SymIntArrayRef sizes, bool must_view,
                                    Reshape reshape) {
  if (const std::optional<Axis> level = level_to_make(x, sizes)) {
    return into_level(x, *level, sizes, must_view, reshape);
  }
  if (has_levels(x)) {
    return from_lists(x, sizes, must_view, reshape);
  }
  if (!is_jagged(x)) {
    return std::nullopt;
  }
  if (takes_rows_of_box(x, sizes)) {
    return out_of_level(x, sizes, must_view, reshape);
  }
  const RaggednessPtr groups = structure_of(x).first().lengths->groups();
  if (!groups || sizes.size() < 2) {
    return std::nullopt;
  }
  if (is_number(sizes[0], groups->batch()) && !known_equal(groups->batch(), x.sym_size(0))) {
    groups->require_length(kOp, groups->longest(),
                           c10::str("sizes ", sizes,
                                    " divide the rows of a ragged dim into equal "
                                    "parts. Give that dim's size, as in view(batch, j, ...)"));
  }
  SymShape own = concat({}, sizes);
  bool has_changed = false;
  for (SymInt& size : own) {
    const std::optional<SymInt> other = own_size(x, size);
    has_changed = has_changed || (other && !other->is_same(size));
    size = other.value_or(size);
  }
  return has_changed ? std::optional(reshape(x, own, must_view)) : std::nullopt;
}

// Dense code would get a view where the cells have had to be packed or reordered.
Tensor as_view_of(const Tensor& result, const Tensor& x, bool is_view, Selector select) {
  const bool is_copy =
      is_jagged(x) && is_jagged(result) && !impl_of(result).origin() && !shares_memory(result, x);
  return is_copy && is_view ? in_place_of_view(wrap(unwrap(result)), x, std::move(select)) : result;
}

bool lies_in_order(const Tensor& x) {
  return is_jagged(x) && impl_of(x).values().is_contiguous_or_false() &&
         std::ranges::is_sorted(structure_of(x).stored_order());
}

Tensor flattened_lists(const Tensor& x, int64_t first, int64_t last) {
  Axis level = structure_of(x).first();
  if (first > level.dim) {
    const Tensor rows = rows_as_batch(x, level.dim).squeeze(level.dim);
    return batch_as_rows(rows.flatten(first - 1, last - 1).unsqueeze(level.dim), level);
  }
  if (first > 0 && last < level.dim) {
    const Tensor rows = rows_as_batch(x, level.dim).flatten(first, last);
    level.dim -= last - first;
    return batch_as_rows(rows, level);
  }
  return level.dim == 1 ? with_level_merged(x).flatten(1, last - 1)
                        : as_box("flatten", x).flatten(first, last);
}

} // namespace

std::optional<Tensor> reshaped(const Tensor& self, SymIntArrayRef sizes, bool must_view,
                               Reshape reshape) {
  if (is_jagged(self) &&
      (!position_of(self).is_first() ||
       (structure_of(self).has_one_ragged_dim() && !structure_of(self).raggedness->groups() &&
        std::ranges::count_if(sizes, is_ragged) < 2))) {
    return std::nullopt;
  }
  const ReplayViews replay;
  const std::optional<Tensor> result = across_levels(self, sizes, must_view, reshape);
  return !result ? result
                 : as_view_of(*result, self, must_view || lies_in_order(self),
                              [all = sizes.vec(), reshape](const Tensor& other) {
                                return reshape(other, all, false);
                              });
}

std::optional<Tensor> flattened(const Tensor& self, int64_t first, int64_t last) {
  const Structure& structure = structure_of(self);
  const bool takes_rows = first == 0 && structure.batch.is_first() && structure.is_ragged(1) &&
                          (structure.has_levels() || structure.ragged_dims().back() > last);
  if (!takes_rows && !structure.has_levels()) {
    return std::nullopt;
  }
  const ReplayViews replay;
  const Tensor result = takes_rows ? rows_as_batch(self, 1).squeeze(1).flatten(0, last - 1)
                                   : flattened_lists(self, first, last);
  return as_view_of(result, self, lies_in_order(self),
                    [=](const Tensor& other) { return other.flatten(first, last); });
}

} // namespace jagged::lists
