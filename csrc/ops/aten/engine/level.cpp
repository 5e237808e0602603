#include "ops/aten/engine/level.h"

#include "core/layout/required_ops.h"
#include "ops/aten/engine/align.h"

namespace jagged {

Level::Level(std::string_view op, Axis axis, int64_t rank)
    : op_(op), axis_{axis.dim, axis.lengths->packed()}, rank_(rank) {}

std::optional<Level> Level::before_last(std::string_view op, at::TensorList operands,
                                        int64_t count) {
  const int64_t rank = std::ranges::max(operands, {}, &Tensor::dim).dim();
  std::optional<Axis> first;
  for (const Tensor& x : operands) {
    if (!is_jagged(x) || has_hidden_batch(x) || x.dim() != rank) {
      continue;
    }
    const int64_t dim = structure_of(x).ragged_dims()[0];
    // A dim of single rows broadcasts.
    if (!first || dim < first->dim || (dim == first->dim && first->lengths->known_uniform(1))) {
      first = {dim, structure_of(x).along(dim)};
    }
  }
  return first && first->dim < rank - count ? std::optional(Level(op, *first, rank)) : std::nullopt;
}

bool Level::holds(RaggednessPtr groups) const {
  while (groups && !groups->known_same_lengths(*lengths())) {
    groups = groups->groups();
  }
  return groups != nullptr;
}

Tensor Level::operand(const Tensor& x) const {
  if (!is_jagged(x)) {
    return dense_operand(x);
  }
  const Structure& structure = structure_of(x);
  if (structure.batch.is_hidden() && holds(structure.first().lengths->groups())) {
    return x;
  }
  TORCH_CHECK(expect(structure.batch_size().sym_eq(lengths()->batch())), op_,
              ": jagged operands must have equal lengths, but their batches hold ",
              lengths()->batch(), " and ", structure.batch_size(), " sequences");
  if (structure.batch.is_hidden()) {
    return operand(Alignment(op_, rank_, kFirst, lengths()->batch()).operand(x));
  }
  TORCH_CHECK(x.dim() == rank_ && structure.batch.is_first(), op_, ": expected ", rank_,
              " dims with the batch first in each jagged operand, but got shape ", x.sym_sizes(),
              ". A value for an outer level needs size 1 in the inner dims, as from keepdim=True");
  if (!structure.is_ragged(dim())) {
    return repeated(x);
  }
  const Raggedness& own = *structure.along(dim());
  if (!own.known_same_lengths(*lengths()) && own.known_uniform(1)) {
    return operand(x.select(dim(), 0).unsqueeze(dim()));
  }
  lengths()->require_same_lengths(op_, own);
  return rows_as_batch(
      structure.has_levels() && structure.first().dim != dim() ? as_box(op_, x) : x, dim());
}

Tensor Level::repeated(const Tensor& x) const {
  TORCH_CHECK(is_number(x.sym_size(dim()), 1), op_,
              ": a jagged operand must have size 1 in the other's ragged dim ", dim(),
              ", but has shape ", x.sym_sizes());
  if (has_levels(x)) {
    return x.index_select(0, lengths()->spread(iota(lengths()->batch(), x.device())));
  }
  const Jagged own = unwrap(x);
  const Structure each = own.structure.map(
      [&](const RaggednessPtr& side) { return side->for_each_row_of(lengths()); });
  return wrap(Jagged::from_rows(
      prim::take_ranges(own.rows(), lengths()->spread(own.raggedness().starts()),
                        each.raggedness->offsets(), each.raggedness->row_count(), false),
      each));
}

Tensor Level::dense_operand(const Tensor& x) const {
  const int64_t missing = rank_ - x.dim();
  const bool has_batch = missing == 0 && !known_equal(x.sym_size(0), 1);
  const SymInt batch = lengths()->batch();
  TORCH_CHECK(!has_batch || expect(x.sym_size(0).sym_eq(batch)), op_,
              ": a dense operand must have size 1 or the batch size, ", batch,
              ", in dim 0, but has shape ", x.sym_sizes());
  if (dim() < missing || known_equal(x.sym_size(dim() - missing), 1)) {
    return has_batch ? lengths()->spread(x) : x;
  }
  lengths()->require_length(
      op_, x.sym_size(dim() - missing),
      c10::str("a dense operand of shape ", x.sym_sizes(), " meets the ragged dim ", dim()));
  SymShape all = concat(SymShape(missing, SymInt(1)), x.sym_sizes());
  all[0] = batch;
  return move_dim(x.expand_symint(all), dim(), 1).flatten(0, 1).unsqueeze(dim());
}

SymInt Level::size(const SymInt& size) {
  if (!is_ragged(size) || holds(groups_of(size))) {
    return size;
  }
  const RaggednessPtr each = raggedness_of(size);
  TORCH_CHECK(expect(each->batch().sym_eq(lengths()->batch())), op_, ": the ragged size ", size,
              " must belong to the batch of ", lengths()->batch(),
              " sequences or to its inner lists, but is of ", each->batch());
  return ragged_size(held_.emplace_back(each->for_each_row_of(lengths())));
}

SymShape Level::sizes(SymIntArrayRef given) {
  TORCH_CHECK(is_number(given[0], -1) || is_number(given[0], lengths()->batch()), op_,
              ": expected the batch size, ", lengths()->batch(), ", in dim 0, but got sizes ",
              given);
  SymShape inner{lengths()->row_count()};
  for (int64_t d = 1; d < std::ssize(given); ++d) {
    inner.push_back(d == dim() ? 1 : size(given[d]));
  }
  return inner;
}

} // namespace jagged
