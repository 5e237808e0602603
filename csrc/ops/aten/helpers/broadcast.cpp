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
    if (structure_.matrix ||
        (other.raggedness == structure_.raggedness && other.dim == structure_.dim)) {
      continue;
    }
    if (!structure_.raggedness || other.matrix ||
        (other.dim == structure_.dim && stretches_to(*structure_.raggedness, *other.raggedness))) {
      structure_ = other.packed();
    } else if (other.dim != structure_.dim) {
      const bool in_order = structure_.dim < other.dim;
      const Structure major = in_order ? structure_ : other;
      const Structure minor = in_order ? other : structure_;
      structure_ = Structure::of_matrix(RaggedMatrix::of(major.raggedness, minor.raggedness),
                                        major.dim, minor.dim);
    }
  }
  if (structure_.matrix) {
    std::ranges::for_each(operands, [&](const Tensor& operand) { stretch_matrix(operand); });
  }
}

void Broadcast::stretch_matrix(const Tensor& operand) {
  for (const int64_t d : is_jagged(operand) ? structure_of(operand).ragged_dims() : Dims()) {
    const RaggednessPtr& lengths = structure_of(operand).along(d);
    if (structure_.is_ragged(d) && stretches_to(*structure_.along(d), *lengths)) {
      const auto along = [&](int64_t own) {
        return own == d ? lengths->packed() : structure_.along(own);
      };
      structure_.matrix = RaggedMatrix::of(along(structure_.dim), along(structure_.minor_dim));
      structure_.raggedness = structure_.matrix->cells();
    }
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
  const bool reaches_ragged =
      operand.dim() >= rank_ - std::max(structure_.dim, structure_.minor_dim);
  return reaches_ragged ? dense_values(operand) : operand;
}

bool Broadcast::is_per_sequence(const Tensor& dense) const {
  return !is_jagged(dense) && !structure_.matrix && dense.dim() == rank_ &&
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
  for (const int64_t d : {structure_.dim, structure_.minor_dim}) {
    if (d == 0 || d < missing || known_equal(given.sym_size(d - missing), 1)) {
      continue;
    }
    structure_.along(d)->require_length(
        op_, given.sym_size(d - missing),
        c10::str("a dense operand of shape ", given.sym_sizes(), " meets the ragged dim ", d));
    Jagged x{given.view_symint(concat(SymShape(missing, SymInt(1)), given.sym_sizes())), {}};
    x = make_ragged(op_, x.values, d, structure_.raggedness->batch());
    if (const int64_t other = structure_.minor_dim;
        other != 0 && other != d && !known_equal(x.values.sym_size(other - 1), 1)) {
      x = make_ragged(op_, jagged::wrap(x), other, x.batch());
    }
    return jagged_values(x);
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
  if (structure_.matrix && !x.structure.matrix && structure_.is_ragged(x.dim())) {
    const bool major = x.dim() == structure_.dim;
    const int64_t other = major ? structure_.minor_dim : structure_.dim;
    TORCH_CHECK(known_equal(x.values.sym_size(other - 1), 1), op_,
                ": an operand that is ragged in dim ", x.dim(),
                " must have size 1 in the other's ragged dim ", other, ", but has size ",
                x.values.sym_size(other - 1));
    structure_.along(x.dim())->require_same_lengths(op_, x.raggedness());
    const Tensor rows = move_dim(major ? x.values : x.values.transpose(x.dim() - 1, other - 1),
                                 structure_.dim - 1, 0);
    return move_dim(
        major ? structure_.matrix->spread_major(rows) : structure_.matrix->spread_minor(rows), 0,
        structure_.dim - 1);
  }
  if (!structure_.matrix && !x.structure.matrix && x.dim() == structure_.dim &&
      structure_.raggedness->known_same_lengths(x.raggedness())) {
    return x.values;
  }
  return values_as(op_, x, structure_);
}

Jagged make_ragged(std::string_view op, const Tensor& tensor, int64_t dim, const SymInt& batch) {
  if (!is_jagged(tensor)) {
    check_batch(op, tensor, batch);
    const Tensor rows = move_dim(expand_dim(tensor, 0, batch), dim, 1).flatten(0, 1);
    return Jagged::from_rows(
        rows, {Raggedness::uniform(batch, tensor.sym_size(dim), tensor.device()), dim});
  }
  Jagged x = unwrap(tensor);
  if (x.structure.is_ragged(dim)) {
    return x;
  }
  TORCH_CHECK_NOT_IMPLEMENTED(
      !x.structure.matrix, op,
      ": a jagged tensor has two ragged dims at most, but this needs a third");
  const Tensor cells = x.values.movedim({x.dim() - 1, dim - 1}, {0, 1}).flatten(0, 1);
  const RaggedMatrixPtr matrix = RaggedMatrix::of(
      x.structure.raggedness, Raggedness::uniform(batch, tensor.sym_size(dim), tensor.device()),
      cells.sym_size(0));
  return {cells.unsqueeze(1).movedim({0, 1}, {x.dim() - 1, dim - 1}),
          Structure::of_matrix(matrix, x.dim(), dim)};
}

Tensor make_regular(const Jagged& given, int64_t dim, const SymInt& length) {
  if (!given.structure.matrix) {
    return move_dim(given.rows().unflatten_symint(0, {given.batch(), length}), 1, dim);
  }
  const Jagged x = given.with_minor(dim);
  const RaggednessPtr& major = x.structure.matrix->major();
  const Tensor cells = x.values.movedim({x.dim() - 1, dim - 1}, {0, 1}).squeeze(1);
  return wrap({cells.unflatten_symint(0, {major->row_count(), length})
                   .movedim({0, 1}, {x.dim() - 1, dim - 1}),
               {major, x.dim()}});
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
