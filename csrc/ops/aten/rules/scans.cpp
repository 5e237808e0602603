// Ops along one dim that keep it: softmax, scans and sorts.
#include "core/tracing/untraced_op.h"
#include "ops/aten/engine/align.h"
#include "ops/aten/engine/level.h"
#include "ops/aten/engine/undecided.h"
#include "ops/aten/helpers/along.h"
#include "ops/aten/helpers/broadcast.h"
#include "ops/jagged/order.h"
#include "ops/jagged/scan.h"
#include "ops/jagged/softmax.h"

namespace jagged {
namespace {

Tensor input(Call& call, const Along& along) {
  const at::ScalarType own =
      call.get<bool>("half_to_float").value_or(false) ? at::kFloat : along.rows().scalar_type();
  return cast(along.rows(), call.get<at::ScalarType>("dtype").value_or(own));
}

template <const prim::Map& kPrimitive>
Results mapped(Call& call, const Tensor& x, int64_t dim) {
  const Along along(x, dim);
  const Tensor rows = input(call, along);
  Tensor result;
  if (rows_are_innermost(rows)) {
    const Tensor columns = move_dim(rows, 0, rows.dim() - 1);
    const RaggednessPtr all = along.segments().tiled(product(rows.sym_sizes().slice(1)));
    result =
        move_dim(kPrimitive(columns.flatten(), all->offsets()).view_as(columns), rows.dim() - 1, 0);
  } else {
    result = kPrimitive(rows, along.offsets());
  }
  return along.wrap(cast(result, call.get<at::ScalarType>("dtype").value_or(result.scalar_type())));
}

Results softmax_backward(Call& call) {
  const Tensor grad = call.tensor();
  const Tensor output = call.tensor(1);
  return output * (grad - (grad * output).sum(call["dim"].toInt(), true));
}

template <bool kLargest>
Results running_extreme(Call&, const Tensor& x, int64_t dim) {
  const Along along(x, dim);
  const Tensor positions = prim::running_extreme(along.rows(), along.offsets(), kLargest);
  return {along.wrap(gather_rows(along.rows(), along.segments(), positions)),
          along.wrap(positions)};
}

Results sort(Call& call, const Tensor& x, int64_t dim) {
  const Along along(x, dim);
  const Tensor positions =
      prim::argsort(along.rows(), along.offsets(), call["descending"].toBool());
  if (call.schema().returns().size() == 1) {
    return along.wrap(positions);
  }
  return {along.wrap(gather_rows(along.rows(), along.segments(), positions)),
          along.wrap(positions)};
}

Results topk(Call& call, const Tensor& x, int64_t dim) {
  const Along along(x, dim);
  const SymInt k = call["k"].toSymInt();
  if (is_ragged(k)) {
    // As in topk(min(j, 5)).
    const auto [values, positions] = x.sort(dim, call["largest"].toBool());
    return {values.narrow_symint(dim, 0, k).clone(), positions.narrow_symint(dim, 0, k).clone()};
  }
  along.require_at_least("topk", k);
  const Tensor positions =
      prim::argtopk(along.rows(), along.offsets(), k, call["largest"].toBool());
  return {along.wrap_fixed(gather_segments(along.rows(), along.segments(), positions)),
          along.wrap_fixed(positions)};
}

Results glu(Call& call, const Tensor& x, int64_t dim) {
  const Tensor& lengths = structure_of(x).along(dim)->lengths_to_check();
  require(lengths.remainder(2) == 0,
          "glu: every length must be even, but sequence {} has length {0}", {lengths});
  const std::vector<Tensor> halves = x.chunk(2, call.dim(x.dim()));
  return halves.front() * halves.back().sigmoid();
}

// A batch that was made from samples of one shape may be ragged in another dim than its steps.
Tensor with_ragged_steps(const char* op, const Tensor& x, int64_t dim) {
  if (!is_jagged(x)) {
    return x;
  }
  const Structure& structure = structure_of(x);
  if (structure.box || structure.dim == dim) {
    return x;
  }
  const SymInt length = structure.raggedness->longest();
  structure.raggedness->require_length(
      op, length,
      c10::str("dim= must name the steps, but it names a regular dim of shape ", x.sym_sizes()));
  return make_regular(unwrap(x), structure.dim, length);
}

Tensor recur_aligned(const Tensor& given_a, const Tensor& given_b, int64_t given_dim,
                     bool reverse) {
  constexpr const char* kOp = "recurrence";
  const int64_t rank = std::max(given_a.dim(), given_b.dim());
  if (!is_jagged(given_a) && !is_jagged(given_b)) {
    const Tensor b = at::broadcast_tensors({given_a, given_b})[1];
    const int64_t dim = rank < 2 ? 0 : c10::maybe_wrap_dim(given_dim, rank);
    TORCH_CHECK(dim > 0, kOp,
                ": dense operands must have a batch dim and then their steps, but got dim ",
                given_dim, " of shape ", b.sym_sizes());
    const Tensor ragged = wrap(make_ragged(kOp, b, dim, b.sym_size(0)));
    return make_regular(unwrap(recur_aligned(given_a, ragged, dim, reverse)), dim, b.sym_size(dim));
  }
  if (has_levels(given_a) || has_levels(given_b)) {
    const Level level(kOp, structure_of(has_levels(given_b) ? given_b : given_a).first(), rank);
    TORCH_CHECK(c10::maybe_wrap_dim(given_dim, rank) > level.dim(), kOp,
                ": in a list of lists, the steps must be an inner dim, but got dim ", given_dim);
    return level.result(
        recur_aligned(level.operand(given_a), level.operand(given_b), given_dim, reverse));
  }
  const Alignment alignment(kOp, {given_a, given_b});
  const int64_t dim = alignment.position().stored_dim(c10::maybe_wrap_dim(given_dim, rank));
  TORCH_CHECK(dim > 0, kOp, ": the steps cannot be in the batch dim, ", given_dim,
              ". Name their dim with dim=");
  const std::array operands{with_ragged_steps(kOp, alignment.operand(given_a), dim),
                            with_ragged_steps(kOp, alignment.operand(given_b), dim)};
  if (!is_jagged(operands[0]) && !is_jagged(operands[1])) {
    return with_batch_at(recur_aligned(operands[0], operands[1], dim, reverse),
                         alignment.position());
  }
  const Broadcast broadcast(kOp, operands);
  const Structure& structure = broadcast.structure();
  TORCH_CHECK(!structure.box, kOp, ": expected one ragged dim, but got shapes ",
              given_a.sym_sizes(), " and ", given_b.sym_sizes());
  Tensor a = broadcast.values(operands[0]);
  const Tensor b = at::broadcast_tensors({a, broadcast.values(operands[1])})[1];
  while (a.dim() > 0 && a.dim() < b.dim()) {
    a = a.unsqueeze(0);
  }
  const Tensor rows =
      prim::recurrence(a.dim() == 0 ? a : move_dim(a, structure.dim - 1, 0),
                       move_dim(b, structure.dim - 1, 0), structure.raggedness->offsets(), reverse);
  return with_batch_at(wrap(Jagged::from_rows(rows, structure)), alignment.position());
}

Tensor recur(const Tensor& a, const Tensor& b, int64_t dim, bool reverse) {
  return with_either_reading({a, b}, {},
                             [dim, reverse](const torch::jit::Stack& given) {
                               return recur_aligned(given[0].toTensor(), given[1].toTensor(), dim,
                                                    reverse);
                             })
      .tensor();
}

const RuleTable kRules("Softmax, scans and sorts",
                       {
                           {"softmax _softmax special_softmax", by_dim<mapped<prim::softmax>>,
                            "-KD", kAlongDim},
                           {"log_softmax _log_softmax special_log_softmax",
                            by_dim<mapped<prim::log_softmax>>, "-KD", kAlongDim},
                           {"_softmax_backward_data", softmax_backward, "-CC", kComposite},
                           {"cumsum", by_dim<mapped<prim::cumsum>>, "-KD", kAlongDim},
                           {"cumprod", by_dim<mapped<prim::cumprod>>, "-KD", kAlongDim},
                           {"logcumsumexp", by_dim<mapped<prim::logcumsumexp>>, "-KD", kAlongDim},
                           {"cummax", by_dim<running_extreme<true>>, "-KD", kAlongDim},
                           {"cummin", by_dim<running_extreme<false>>, "-KD", kAlongDim},
                           {"sort argsort", by_dim<sort>, "-KD", kAlongDim},
                           {"topk", by_dim<topk>, "-KD", kAlongDim},
                           {"glu", by_dim<glu>, "-CD", kAlongDim},
                       });

} // namespace

TORCH_LIBRARY_FRAGMENT(jagged, m) {
  define_like_rule(m, "_recur(Tensor a, Tensor b, int dim, bool reverse) -> Tensor", recur);
}

} // namespace jagged
