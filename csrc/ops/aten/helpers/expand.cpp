#include "ops/aten/helpers/expand.h"

#include "core/tensor/construct.h"
#include "ops/aten/engine/align.h"
#include "ops/aten/engine/level.h"
#include "ops/aten/engine/undecided.h"
#include "ops/aten/engine/write.h"
#include "ops/aten/helpers/broadcast.h"
#include "ops/aten/helpers/select_sequences.h"

namespace jagged {
namespace {

// The tensor is batch-first or dense, and no size is -1.
Tensor expanded(const Tensor& self, SymIntArrayRef sizes) {
  const int64_t rank = std::ssize(sizes);
  if (!is_jagged(self) && !any_ragged(sizes)) {
    const ReplayViews replay;
    return self.expand_symint(sizes);
  }
  if (!any_ragged(sizes)) {
    // As from x[:, :1].expand(-1, 4, -1).
    const int64_t dim = structure_of(self).dim;
    const Jagged x = unwrap(self);
    const SymInt length = x.structure.along(dim)->known_uniform(1) ? 1 : sizes[dim];
    x.structure.along(dim)->require_length("expand", length,
                                           "the ragged dim is given a fixed size");
    return make_regular(x, dim, length).expand_symint(sizes);
  }
  if (is_jagged(self)) {
    TORCH_CHECK(!is_ragged(sizes[0]) && sizes[0] == self.sym_size(0),
                "expand: the batch size of a jagged tensor cannot change, but it is ",
                self.sym_size(0), " and got ", sizes[0]);
    const Structure& own = structure_of(self);
    bool same = true;
    SymShape shape;
    for (int64_t d = 1; d < rank; ++d) {
      same = same && is_ragged(sizes[d]) == own.is_ragged(d) &&
             (!own.is_ragged(d) ||
              raggedness_of(sizes[d], own.along(d))->known_same_lengths(*own.along(d)));
      shape.push_back(own.is_ragged(d) ? -1 : sizes[d]);
    }
    if (same) {
      const ReplayViews replay;
      const Jagged x = unwrap_view(self);
      return view_of(self, {x.values.expand_symint(shape), own});
    }
  }
  const Shape shape = parse_shape("expand", sizes, kFirst);
  const int64_t full_rank = std::ssize(shape.values) + 1;
  return read_only(
      wrap(
          {Broadcast("expand", shape.structure, full_rank).values(self).expand_symint(shape.values),
           shape.structure}),
      "expand");
}

// How many sequences the sizes have for each of a tensor that was made from a ragged size. It is
// more than 1 where heads have since been folded into the batch.
int64_t heads_in_batch(const Tensor& tensor, SymIntArrayRef sizes) {
  if (!is_jagged(tensor) || !has_hidden_batch(tensor) ||
      structure_of(tensor).raggedness->opaque()) {
    return 1;
  }
  const SymInt own = structure_of(tensor).raggedness->batch();
  for (const SymInt& size : sizes) {
    if (const SymInt batch = is_ragged(size) ? raggedness_of(size)->batch() : own;
        own > 0 && batch > own && batch % own == 0) {
      return (batch / own).expect_int();
    }
  }
  return 1;
}

} // namespace

Tensor expand_to(const Tensor& tensor, SymIntArrayRef given,
                 std::optional<BatchPosition> position) {
  if (!is_jagged(tensor) && !any_ragged(given)) {
    return tensor.expand_symint(given);
  }
  const int64_t rank = std::ssize(given);
  const int64_t missing = rank - tensor.dim();
  TORCH_CHECK(missing >= 0, "expand: expected at least ", tensor.dim(), " sizes for shape ",
              tensor.sym_sizes(), ", but got ", given);
  SymShape sizes(given.begin(), given.end());
  for (int64_t d = missing; d < rank; ++d) {
    sizes[d] = is_number(sizes[d], -1) ? tensor.sym_size(d - missing) : sizes[d];
  }
  if (is_jagged(tensor) && missing == 0 && position_of(tensor).is_first() && !is_in_doubt(tensor) &&
      !is_ragged(sizes[0]) && !known_equal(sizes[0], tensor.sym_size(0)) &&
      known_equal(tensor.sym_size(0), 1) && sizes[0] >= 0) {
    const Tensor batch = repeated_sequence(tensor, sizes[0]);
    for (const int64_t d : structure_of(tensor).ragged_dims()) {
      sizes[d] = same_sizes(sizes[d], tensor.sym_size(d)) ? batch.sym_size(d) : sizes[d];
    }
    return read_only(wrap(unwrap(expand_to(batch, sizes, position))), "expand");
  }
  if (const std::optional<Axis> axis = outer_level_in(sizes)) {
    Level level("expand", *axis, rank);
    const Tensor rows = expand_to(level.operand(tensor), level.sizes(sizes), kFirst);
    return has_levels(tensor) ? batch_as_rows(rows, level.axis())
                              : read_only(level.result(rows), "expand");
  }
  if (has_levels(tensor)) {
    return expand_to(as_box("expand", tensor), sizes, position);
  }
  if (const int64_t heads = heads_in_batch(tensor, sizes); heads > 1) {
    const Tensor shown = batch_first(tensor);
    const Tensor owners = iota(shown.sym_size(0), at::kCPU).repeat_interleave(heads);
    const Tensor folded = with_batch_at(take_sequences(shown, owners), BatchPosition::hidden());
    for (int64_t d = missing; d < rank; ++d) {
      if (is_ragged(sizes[d]) && sizes[d] == tensor.sym_size(d - missing)) {
        sizes[d] = folded.sym_size(d - missing);
      }
    }
    return expand_to(folded, sizes, position);
  }
  const SymInt batch =
      is_jagged(tensor) ? structure_of(tensor).raggedness->batch() : batch_size_in("expand", sizes);
  if (is_jagged(tensor) && !has_hidden_batch(tensor)) {
    const BatchPosition own = position_of(tensor).after_insert(0, missing);
    TORCH_CHECK(!position || position->is_hidden() || position == own,
                "expand: the batch must be dim ", position->dim(), " of ", given, ", but shape ",
                tensor.sym_sizes(), " puts it in dim ", own.dim());
    position = own;
  } else if (!position) {
    position = guess_position(sizes, batch, [&](int64_t d) {
      return !is_jagged(tensor) || d < missing ||
             (is_number(tensor.sym_size(d - missing), 1) && !is_number(given[d], -1));
    });
  }
  const BatchPosition place = position->is_hidden() ? BatchPosition::hidden() : *position;
  const Tensor source = Alignment("expand", rank, place, batch).operand(tensor);
  return with_batch_at(expanded(source, place.stored(sizes, batch)), place);
}

} // namespace jagged
