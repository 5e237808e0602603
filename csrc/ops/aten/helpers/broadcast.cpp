#include "ops/aten/helpers/broadcast.h"

#include "ops/aten/helpers/along.h"

namespace jagged {
namespace {

// As after x[:, :1]. Such a dim broadcasts, as it would in each sequence on its own.
bool is_single(const Raggedness& raggedness) {
  return !raggedness.opaque() && raggedness.facts().longest <= 1;
}

// Whether `own` is such a dim, and has a row wherever `wanted` has any.
bool stretches_to(const Raggedness& own, const Raggedness& wanted) {
  return is_single(own) && !wanted.opaque() && !is_single(wanted) &&
         own.batch() == wanted.batch() &&
         (own.lengths_to_check() == wanted.lengths_to_check().clamp_max(1)).all().item<bool>();
}

Jagged stretched(const Jagged& x, int64_t dim, const RaggednessPtr& lengths) {
  const Along from(x, dim);
  const Along to = from.resized(lengths);
  const RaggednessPtr copies = Raggedness::from_lengths(
      from.segments().spread(to.segments().lengths()), to.segments().row_count());
  return unwrap(to.wrap(copies->spread(from.rows())));
}

void check_batch(std::string_view op, const Tensor& dense, const SymInt& batch) {
  TORCH_CHECK(known_equal(dense.sym_size(0), 1) || expect(dense.sym_size(0).sym_eq(batch)), op,
              ": a dense operand must have size 1 or the batch size, ", batch,
              ", in dim 0, but has shape ", dense.sym_sizes());
}

Tensor expand_dim(const Tensor& tensor, int64_t dim, const SymInt& size) {
  SymShape shape(tensor.dim(), SymInt(-1));
  shape[dim] = size;
  return tensor.expand_symint(shape);
}

} // namespace

Broadcast::Broadcast(std::string_view op, at::TensorList operands) : op_(op) {
  for (const Tensor& operand : operands) {
    rank_ = std::max(rank_, operand.dim());
    if (!is_jagged(operand)) {
      continue;
    }
    const Structure& other = structure_of(operand);
    TORCH_INTERNAL_ASSERT(!other.has_levels());
    if (!structure_.raggedness) {
      structure_ = other.packed();
    } else if (other.raggedness != structure_.raggedness || other.dim != structure_.dim ||
               other.minor_dims != structure_.minor_dims) {
      grow_to(other.packed());
    }
  }
}

void Broadcast::grow_to(const Structure& other) {
  Axes axes = structure_.axes();
  const size_t before = axes.size();
  bool stretches = false, is_others = true; // whether the other has all of the result's lengths
  for (Axis& axis : axes) {
    const RaggednessPtr theirs = other.is_ragged(axis.dim) ? other.along(axis.dim) : nullptr;
    is_others = is_others && theirs && !stretches_to(*theirs, *axis.lengths);
    if (theirs && stretches_to(*axis.lengths, *theirs)) {
      axis.lengths = theirs;
      stretches = true;
    }
  }
  std::ranges::copy_if(other.axes(), std::back_inserter(axes),
                       [&](const Axis& axis) { return !structure_.is_ragged(axis.dim); });
  if (axes.size() > before) {
    std::ranges::sort(axes, {}, &Axis::dim);
  }
  if (stretches || axes.size() > before) {
    structure_ = is_others ? other : Structure::of(axes);
  }
}

Tensor Broadcast::values(const Tensor& operand) const {
  if (is_jagged(operand)) {
    TORCH_CHECK(operand.dim() == rank_, op_, ": broadcasting to ", rank_,
                " dims would move the batch dim of a jagged operand of shape ",
                operand.sym_sizes());
    return jagged_values(unwrap(operand));
  }
  TORCH_CHECK(operand.dim() <= rank_, op_, ": a dense operand of shape ", operand.sym_sizes(),
              " has more than the jagged tensor's ", rank_, " dims");
  const int64_t last = structure_.box ? structure_.ragged_dims().back() : structure_.dim;
  const bool reaches_ragged = operand.dim() >= rank_ - last;
  return reaches_ragged ? dense_values(operand) : operand;
}

bool Broadcast::is_per_sequence(const Tensor& dense) const {
  return !is_jagged(dense) && !structure_.box && dense.dim() == rank_ &&
         !known_equal(dense.sym_size(0), 1) && known_equal(dense.sym_size(structure_.dim), 1);
}

Tensor Broadcast::per_sequence(const Tensor& dense) const {
  check_batch(op_, dense, structure_.raggedness->batch());
  return dense.squeeze(structure_.dim);
}

Tensor Broadcast::spread(const Tensor& per_sequence) const {
  return move_dim(structure_.raggedness->spread(per_sequence), 0, structure_.dim - 1);
}

Tensor Broadcast::dense_values(const Tensor& given) const {
  const int64_t missing = rank_ - given.dim();
  Tensor ragged;
  for (const int64_t d : structure_.stored_order()) {
    if (d < missing || known_equal(given.sym_size(d - missing), 1)) {
      continue;
    }
    structure_.along(d)->require_length(
        op_, given.sym_size(d - missing),
        c10::str("a dense operand of shape ", given.sym_sizes(), " meets the ragged dim ", d));
    ragged = jagged::wrap(make_ragged(
        op_,
        ragged.defined()
            ? ragged
            : given.view_symint(concat(SymShape(missing, SymInt(1)), given.sym_sizes())),
        d, structure_.raggedness->batch()));
  }
  if (ragged.defined()) {
    return jagged_values(unwrap(ragged));
  }
  if (missing > 0) {
    return given;
  }
  return known_equal(given.sym_size(0), 1) ? given.squeeze(0) : spread(per_sequence(given));
}

Tensor Broadcast::jagged_values(const Jagged& x) const {
  if (x.structure.raggedness != structure_.raggedness) {
    for (const int64_t d : x.structure.ragged_dims()) {
      if (structure_.is_ragged(d) && stretches_to(*x.structure.along(d), *structure_.along(d))) {
        return jagged_values(stretched(x, d, structure_.along(d)));
      }
    }
  }
  if (x.structure.minor_dims.size() < structure_.minor_dims.size() &&
      std::ranges::all_of(x.structure.stored_order(),
                          [&](int64_t d) { return structure_.is_ragged(d); })) {
    return along_missing_sides(x);
  }
  return values_as(op_, x, structure_);
}

Tensor Broadcast::along_missing_sides(const Jagged& x) const {
  const Axes all = structure_.axes();
  Dims order;
  Sides sides;
  for (const auto& [d, lengths] : all) {
    if (x.structure.is_ragged(d)) {
      lengths->require_same_lengths(op_, *x.structure.along(d));
      order.push_back(d);
      sides.push_back(lengths);
    } else {
      TORCH_CHECK(known_equal(x.values.sym_size(d - 1), 1), op_,
                  ": an operand that is ragged in dim ", x.dim(),
                  " must have size 1 in the other's ragged dim ", d, ", but has size ",
                  x.values.sym_size(d - 1));
    }
  }
  const Tensor values = x.in_order(order).values;
  const int64_t dim = structure_.dim - 1;
  Tensor rows =
      move_dim(order[0] - 1 == dim ? values : values.transpose(order[0] - 1, dim), dim, 0);
  for (size_t i = 0; i < all.size(); ++i) {
    if (!x.structure.is_ragged(all[i].dim)) {
      sides.insert(sides.begin() + i, all[i].lengths);
      rows = (sides.size() == all.size() ? structure_.box : Box::of(sides))->spread(rows, i);
    }
  }
  return move_dim(rows, 0, dim);
}

Jagged make_ragged(std::string_view op, const Tensor& tensor, int64_t dim, const SymInt& batch) {
  if (!is_jagged(tensor)) {
    check_batch(op, tensor, batch);
    const Tensor rows = move_dim(expand_dim(tensor, 0, batch), dim, 1).flatten(0, 1);
    return Jagged::from_rows(
        rows, {Raggedness::uniform(batch, tensor.sym_size(dim), tensor.device()), dim});
  }
  Jagged x = unwrap(tensor);
  TORCH_INTERNAL_ASSERT(!x.structure.has_levels());
  if (x.structure.is_ragged(dim)) {
    return x;
  }
  const Tensor cells = x.values.movedim({x.dim() - 1, dim - 1}, {0, 1}).flatten(0, 1);
  Axes axes = x.structure.axes();
  axes.push_back({dim, Raggedness::uniform(batch, tensor.sym_size(dim), tensor.device())});
  return {cells.unsqueeze(1).movedim({0, 1}, {x.dim() - 1, dim - 1}),
          Structure::of(axes, {}, cells.sym_size(0))};
}

Tensor make_regular(const Jagged& given, int64_t dim, const SymInt& length) {
  if (!given.structure.box) {
    return move_dim(given.rows().unflatten_symint(0, {given.batch(), length}), 1, dim);
  }
  const Jagged x = given.with_last(dim);
  Structure rest = x.structure.leading();
  rest.batch = kFirst;
  const Tensor cells = x.values.movedim({x.dim() - 1, dim - 1}, {0, 1}).squeeze(1);
  return wrap({cells.unflatten_symint(0, {rest.raggedness->row_count(), length})
                   .movedim({0, 1}, {x.dim() - 1, dim - 1}),
               rest});
}

Tensor coordinates(const Tensor& x, int64_t dim) {
  const Structure& structure = structure_of(x);
  if (!structure.is_ragged(dim)) {
    return move_dim(as_column(iota(x.sym_size(dim), x.device()), x.dim()), 0, dim);
  }
  const RaggednessPtr raggedness = structure.along(dim)->packed();
  return wrap(
      Jagged::from_rows(as_column(raggedness->positions(), x.dim() - 1), {raggedness, dim}));
}

} // namespace jagged
