#include "ops/aten/engine/align.h"

#include "ops/aten/engine/undecided.h"
#include "ops/aten/engine/write.h"

namespace jagged {
namespace {

// The size of a dim among the `rank` that the tensor is broadcast to.
SymInt size_among(const Tensor& tensor, int64_t dim, int64_t rank) {
  return rank - dim > tensor.dim() ? 1 : tensor.sym_size(dim - rank);
}

Tensor with_ones(Tensor tensor, int64_t dim, int64_t count) {
  const ReplayViews replay;
  for (int64_t i = 0; i < count; ++i) {
    tensor = tensor.unsqueeze(dim);
  }
  return tensor;
}

} // namespace

Tensor batch_first(const Tensor& x) {
  return position_of(x).is_uniform() ? unwrap_view(x).values : with_batch(x, kFirst);
}

Tensor with_batch_at(const Tensor& x, BatchPosition position) {
  if (is_jagged(x)) {
    return with_batch(x, position.is_hidden() ? BatchPosition::hidden() : position);
  }
  const ReplayViews replay;
  if (!position.is_hidden()) {
    return move_dim(x, 0, position.dim());
  }
  return Scope::current() == nullptr && known_equal(x.sym_size(0), 1) ? x.squeeze(0)
                                                                      : as_uniform(x);
}

Tensor repeated_sequence(const Tensor& x, const SymInt& count) {
  const Tensor zeros = at::zeros_symint({count}, at::device(x.device()).dtype(at::kLong));
  return with_batch(with_batch(x, kFirst).index_select(0, zeros), position_of(x));
}

Alignment::Alignment(std::string_view op, at::TensorList operands, int64_t fixed, bool compares)
    : op_(op) {
  for (const Tensor& operand : operands) {
    rank_ = std::max(rank_, operand.dim());
  }
  const Tensor* model = nullptr;
  for (const Tensor& operand : operands) {
    if (!is_jagged(operand)) {
      continue;
    }
    TORCH_INTERNAL_ASSERT(!structure_of(operand).has_levels());
    const SymInt batch = structure_of(operand).raggedness->batch();
    TORCH_CHECK(model == nullptr || expect(batch.sym_eq(batch_)), op,
                ": jagged operands must have equal lengths, but their batches hold ", batch_,
                " and ", batch, " sequences");
    batch_ = batch;
    const BatchPosition own = position_of(operand).after_insert(0, rank_ - operand.dim());
    if (!own.is_hidden()) {
      TORCH_CHECK(
          position_.is_hidden() || position_ == own, op,
          ": jagged operands must have their batch in the same dim, but broadcasting shapes ",
          model->sym_sizes(), " and ", operand.sym_sizes(), " puts it in dims ", position_.dim(),
          " and ", own.dim(),
          ". If one was made from sizes and has a dim of the batch's size by chance, see "
          "docs/semantics.md");
      position_ = own;
    }
    model = model == nullptr || !own.is_hidden() ? &operand : model;
  }
  if (position_.is_hidden() && Scope::current() == nullptr) {
    guess(operands, fixed, compares);
  }
}

void Alignment::guess(at::TensorList operands, int64_t fixed, bool compares) {
  SymShape sizes(std::max<int64_t>(rank_ - fixed, 0), SymInt(1));
  std::vector<bool> taken(sizes.size());   // by a hidden operand
  std::vector<bool> reached(sizes.size()); // by a dense one
  for (const Tensor& operand : operands) {
    for (int64_t d = rank_ - operand.dim(); d < std::ssize(sizes); ++d) {
      const SymInt size = size_among(operand, d, rank_);
      reached[d] = reached[d] || !is_jagged(operand);
      if (!taken[d] && !is_number(size, 1)) {
        sizes[d] = size;
        taken[d] = is_jagged(operand);
      }
    }
  }
  const auto is_new = [&](int64_t d) { return reached[d] && !taken[d]; };
  position_ =
      guess_position(sizes, batch_, [&](int64_t d) { return is_new(d) && (d == 0 || compares); });
}

Tensor Alignment::operand(const Tensor& tensor) const {
  const int64_t missing = rank_ - tensor.dim();
  if (!is_jagged(tensor)) {
    if (position_.is_hidden()) {
      return missing == 0 && rank_ > 0 ? tensor.unsqueeze(0) : tensor;
    }
    return position_.is_first() || position_.dim() < missing
               ? tensor
               : move_dim(with_ones(tensor, 0, missing), position_.dim(), 0);
  }
  if (position_.is_hidden() || !has_hidden_batch(tensor)) {
    return with_ones(batch_first(tensor), 1, missing);
  }
  return position_.dim() < missing ? with_ones(batch_first(tensor), 1, missing - 1)
                                   : own_slices(with_ones(batch_first(tensor), 1, missing), tensor);
}

// A hidden tensor shows a dim where the others have their batch. Sequence i takes slice i of it.
Tensor Alignment::own_slices(const Tensor& batched, const Tensor& shown) const {
  const ReplayViews replay;
  const int64_t dim = position_.dim() + 1;
  const SymInt size = batched.sym_size(dim);
  if (is_number(size, 1)) {
    return batched.squeeze(dim);
  }
  TORCH_CHECK(is_number(size, batch_), op_,
              ": a tensor made from a ragged size alone needs size 1 or the batch size, ", batch_,
              ", where it meets the batch dim, but has shape ", shown.sym_sizes(),
              " and meets it in dim ", position_.dim() - rank_, ". Add a dim there with [None]");
  if (!is_jagged(batched)) {
    return batched.diagonal(0, 0, dim).movedim(-1, 0);
  }
  const Jagged all = unwrap(batched);
  const Tensor rows = move_dim(all.rows(), dim < all.dim() ? dim : dim - 1, 1);
  const c10::List<OptionalTensor> indices{iota(rows.sym_size(0), rows.device()),
                                          all.raggedness().spread(iota(size, rows.device()))};
  return read_only(
      wrap(Jagged::from_rows(at::index(rows, indices), all.structure.after_remove({dim}))),
      "broadcasting");
}

Tensor as_batch_if_it_fits(std::string_view op, const Tensor& result, at::TensorList operands) {
  if (!has_hidden_batch(result) || result.dim() == 0 || Scope::current() != nullptr) {
    return result;
  }
  const SymInt batch = structure_of(result).raggedness->batch();
  const auto is_new = [&](int64_t d) {
    return d == 0 && std::ranges::none_of(operands, [&](const Tensor& operand) {
             return is_jagged(operand) &&
                    std::ranges::any_of(operand.sym_sizes(), [&](const SymInt& size) {
                      return is_number(size, result.sym_size(0));
                    });
           });
  };
  const BatchPosition position = guess_position(result.sym_sizes(), batch, is_new);
  return position.is_hidden()
             ? result
             : with_batch_at(Alignment(op, result.dim(), position, batch).operand(result).clone(),
                             position);
}

} // namespace jagged
