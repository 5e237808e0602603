#include "ops/aten/helpers/select_sequences.h"

#include "core/layout/required_ops.h"
#include "core/tensor/levels.h"
#include "ops/aten/helpers/row_slices.h"

#include <ATen/ops/as_strided_native.h>

namespace jagged {
namespace {

// Element i of a vector of the raggedness, with no op and no pass over the batch when it is known.
SymInt start_of(const Raggedness& raggedness, const SymInt& i) {
  return raggedness.opaque() ? read_count(raggedness.offsets().select_symint(0, i))
                             : numbers(raggedness.facts().offsets)[i.expect_int()];
}

SymInt length_of(const Raggedness& raggedness, const SymInt& i) {
  return raggedness.opaque() ? read_count(raggedness.lengths().select_symint(0, i))
                             : numbers(raggedness.facts().lengths)[i.expect_int()];
}

// One sequence's rows of the values, with its cells laid out along the sides of a box.
Tensor as_sequence(const Tensor& rows, const Structure& structure, const SymInt& i) {
  if (!structure.box) {
    return rows;
  }
  Dims dims, front;
  SymShape sizes;
  for (const Axis& axis : structure.axes()) {
    front.push_back(std::ssize(dims));
    dims.push_back(axis.dim - 1);
    sizes.push_back(length_of(*axis.lengths, i));
  }
  return Jagged{rows, structure}.cells().unflatten_symint(0, sizes).movedim(front, dims);
}

// The inner lists from `first` on, as one sequence of a list of lists.
Tensor inner_lists(const Tensor& rows, int64_t dim, const SymInt& first, const SymInt& count) {
  return with_batch(slice_sequences(rows, first, first + count).squeeze(dim),
                    BatchPosition::at(dim - 1));
}

// split_with_sizes, without a trip through the dispatcher for each piece.
std::vector<Tensor> cut_directly(const Tensor& values, at::IntArrayRef lengths, int64_t dim) {
  std::vector<Tensor> pieces;
  pieces.reserve(lengths.size());
  at::DimVector sizes(values.sizes());
  int64_t offset = values.storage_offset();
  for (const int64_t length : lengths) {
    sizes[dim] = length;
    pieces.push_back(at::native::as_strided_tensorimpl(values, sizes, values.strides(), offset));
    offset += length * values.stride(dim);
  }
  return pieces;
}

// Autograd refuses a differentiable write to these, or to their base while they are in use.
std::vector<Tensor> views_of(const Tensor& x, c10::function_ref<std::vector<Tensor>()> make) {
  namespace autograd = torch::autograd;
  const bool tracked = !x.is_inference() &&
                       !c10::impl::tls_is_dispatch_key_excluded(c10::DispatchKey::ADInplaceOrView);
  const at::AutoDispatchBelowADInplaceOrView below;
  std::vector<Tensor> views = make();
  const Tensor base = tracked ? base_of(x) : x;
  for (size_t i = 0; tracked && i < views.size(); ++i) {
    autograd::make_variable_differentiable_view(
        views[i], autograd::ViewInfo(base, nullptr, nullptr), std::nullopt, true,
        autograd::CreationMeta::MULTI_OUTPUT_NODE);
  }
  return views;
}

} // namespace

Tensor sequence_at(const Tensor& self, const SymInt& index) {
  const SymInt batch = self.sym_size(0);
  TORCH_CHECK_INDEX(index >= -batch && index < batch, "index ", index,
                    " is out of bounds for a batch of ", batch, " sequences");
  const SymInt i = index < 0 ? index + batch : index;
  const ReplayViews replay;
  const Structure& structure = structure_of(self);
  if (structure.has_levels()) {
    const auto& [dim, level] = structure.outer[0];
    return inner_lists(rows_as_batch(self, dim), dim, start_of(*level, i), length_of(*level, i));
  }
  const Raggedness& rows = *structure.raggedness;
  return as_sequence(slice_rows(self, exposed_values, start_of(rows, i), length_of(rows, i)),
                     structure, i);
}

std::vector<Tensor> sequences_of(const Tensor& self) {
  if (has_levels(self)) {
    const auto& [dim, level] = structure_of(self).outer[0];
    const Tensor rows = rows_as_batch(self, dim);
    std::vector<Tensor> all;
    for (int64_t i = 0; i < level->batch(); ++i) {
      all.push_back(inner_lists(rows, dim, start_of(*level, i), length_of(*level, i)));
    }
    return all;
  }
  // Views that come several at a time are never replayed, so with no gradient they need only a
  // base.
  const bool untracked = !self.requires_grad() && !may_be_differentiated(self) &&
                         !is_in_transform() && !structure_of(self).box &&
                         !is_opaque(impl_of(self).values());
  const Jagged x{untracked ? impl_of(self).values() : exposed_values(self), structure_of(self)};
  const Raggedness& raggedness = x.raggedness();
  const int64_t batch = x.batch().guard_int(__FILE__, __LINE__);
  // One split, holes included, so that backward is one concatenation.
  const bool holes = raggedness.has_holes();
  std::vector<SymInt> sizes;
  sizes.reserve(holes ? 2 * batch + 1 : batch);
  SymInt reached = 0;
  for (int64_t i = 0; i < batch; ++i) {
    if (holes) {
      reached += sizes.emplace_back(start_of(raggedness, i) - reached);
    }
    reached += sizes.emplace_back(length_of(raggedness, i));
  }
  if (holes) {
    sizes.push_back(raggedness.row_count() - reached);
  }
  const auto split = [&] {
    if (untracked && !is_watched() && (x.values.is_cpu() || x.values.is_cuda())) {
      return cut_directly(x.values, c10::asIntArrayRefUnchecked(sizes), x.dim() - 1);
    }
    return batch == 0 ? std::vector<Tensor>()
                      : x.values.split_with_sizes_symint(sizes, x.dim() - 1);
  };
  std::vector<Tensor> pieces = untracked ? views_of(self, split) : split();
  for (int64_t i = 0; (holes || x.structure.box) && i < batch; ++i) {
    pieces[i] = as_sequence(pieces[holes ? 2 * i + 1 : i], x.structure, i);
  }
  pieces.resize(batch);
  return pieces;
}

Tensor slice_sequences(const Tensor& self, const SymInt& begin, const SymInt& end) {
  const Structure& structure = structure_of(self);
  const Raggedness& rows = *structure.raggedness;
  if (known_equal(begin, 0) && known_equal(end, structure.batch_size())) {
    return self.alias();
  }
  const SymInt start = start_of(structure.has_levels() ? *structure.outer[0].lengths : rows, begin);
  const auto part = [&](const RaggednessPtr& all) {
    const Tensor given = all->offsets().slice_symint(0, begin, end + 1);
    const Tensor offsets = given - given.select(0, 0);
    if (!all->has_holes()) {
      return Raggedness::from_offsets(offsets);
    }
    // The last sequence may run on to the end of the values.
    const SymInt stop = end == all->batch() ? all->row_count() : start_of(*all, end);
    return Raggedness::with_holes(offsets, all->lengths().slice_symint(0, begin, end), stop - start,
                                  all->is_slice());
  };
  if (structure.has_levels()) {
    const auto& [dim, level] = structure.outer[0];
    const Tensor inner = slice_sequences(rows_as_batch(self, dim), start, start_of(*level, end));
    return batch_as_rows(inner, {dim, part(level)});
  }
  const Structure sliced = structure.map(part);
  const auto values = [](const Tensor& x) { return unwrap_view(x).values; };
  return view_of(self, {slice_rows(self, values, start, sliced.raggedness->row_count()), sliced});
}

Tensor take_sequences(const Tensor& self, const Tensor& given) {
  TORCH_CHECK_NOT_IMPLEMENTED(
      !is_jagged(given) && given.dim() == 1,
      "indexing the batch of a jagged tensor needs a dense index of 1 dim, but got shape ",
      given.sym_sizes());
  const Tensor index = checked_index(
      "indexing", "a batch", given.to(self.device()),
      at::full({}, at::Scalar(self.sym_size(0)), at::device(self.device()).dtype(at::kLong)), true);
  if (has_levels(self)) {
    const auto& [dim, level] = structure_of(self).outer[0];
    const RaggednessPtr kept = Raggedness::from_lengths(level->lengths().index_select(0, index));
    const Tensor rows = kept->spread(level->starts().index_select(0, index)) + kept->positions();
    return new_batch_as_rows(take_sequences(rows_as_batch(self, dim), rows), {dim, kept});
  }
  const Jagged x = unwrap_view(self);
  const Structure taken = x.structure.map([&](const RaggednessPtr& all) {
    return Raggedness::from_lengths(all->lengths().index_select(0, index));
  });
  const Raggedness& rows = *taken.raggedness;
  return wrap(Jagged::from_rows(prim::take_ranges(x.rows(), x.offsets().index_select(0, index),
                                                  rows.offsets(), rows.row_count(), false),
                                taken));
}

Tensor checked_index(std::string_view op, const char* what, const Tensor& given,
                     const Tensor& sizes, bool from_end) {
  TORCH_CHECK_INDEX(given.scalar_type() == at::kLong || given.scalar_type() == at::kInt, op,
                    ": an index must be int64 or int32, but got ", given.scalar_type());
  const Tensor index = from_end ? at::where(given < 0, given + sizes, cast(given, at::kLong))
                                : cast(given, at::kLong);
  require((index >= 0).logical_and(index < sizes),
          c10::str(op, ": index {0} is out of bounds for ", what, " of length {1}"), {given, sizes},
          Fault::Index);
  return cast(index, at::kLong);
}

} // namespace jagged
