#include "ops/aten/helpers/heads.h"

namespace jagged {

Heads::Heads(std::string_view op, at::TensorList operands) {
  const Tensor& first =
      *std::ranges::find_if(operands, [](const Tensor& operand) { return is_jagged(operand); });
  TORCH_CHECK(first.dim() >= 3, op,
              ": a jagged operand needs a batch dim and two more, but got shape ",
              first.sym_sizes());
  batch_ = first.sym_size(0);
  shape_.assign(first.dim() - 3, 1);
  for (const Tensor& operand : operands) {
    TORCH_CHECK(is_jagged(operand) ? operand.dim() == rank() : operand.dim() <= rank(), op,
                ": operands must have the ", rank(), " dims of shape ", first.sym_sizes(),
                ", but got shape ", operand.sym_sizes());
    const Tensor full = with_rank(operand);
    const SymIntArrayRef middle = full.sym_sizes().slice(1, shape_.size());
    TORCH_CHECK_NOT_IMPLEMENTED(!any_ragged(middle), op,
                                ": only the last two dims may be ragged here, but got shape ",
                                operand.sym_sizes());
    shape_ = at::infer_size_symdimvector(shape_, middle);
  }
}

Tensor Heads::with_rank(const Tensor& operand) const {
  return operand.dim() == rank()
             ? operand
             : operand.view_symint(
                   concat(SymShape(rank() - operand.dim(), SymInt(1)), operand.sym_sizes()));
}

Tensor Heads::fold(const Tensor& tensor, int64_t dim) const {
  if (shape_.empty()) {
    return tensor.unsqueeze(dim);
  }
  const SymIntArrayRef sizes = tensor.sym_sizes();
  const bool complete = sizes.slice(dim, shape_.size()) == SymIntArrayRef(shape_);
  const Tensor full = complete ? tensor
                               : tensor.expand_symint(concat(concat(sizes.slice(0, dim), shape_),
                                                             sizes.slice(dim + shape_.size())));
  return full.flatten(dim, dim + std::ssize(shape_) - 1);
}

Tensor Heads::unfold(const Tensor& folded, int64_t dim) const {
  return shape_.empty()       ? folded.squeeze(dim)
         : shape_.size() == 1 ? folded
                              : folded.unflatten_symint(dim, shape_);
}

Tensor Heads::wrap_rows(const Tensor& rows, const RaggednessPtr& raggedness) const {
  return wrap(Jagged::from_rows(unfold(rows, 1), {raggedness, rank() - 2}));
}

Tensor Heads::wrap_cells(const Tensor& cells, const BoxPtr& pairs) const {
  return wrap({unfold(cells, 0).unsqueeze(-1), Structure::of(pairs, {rank() - 2, rank() - 1})});
}

} // namespace jagged
