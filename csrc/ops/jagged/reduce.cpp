#include "ops/jagged/reduce.h"

#include "core/layout/required_ops.h"
#include "ops/jagged/broadcast.h"
#include "ops/jagged/define.h"
#include "ops/jagged/rows.h"
#include "ops/jagged/scan.h"
#include "ops/jagged/sequences.h"

namespace jagged {
namespace {

using kernels::Reduction;
using prim::Fill;

struct Kind {
  const char* name;
  Reduction reduction;
  Tensor (*dense)(const Tensor&);
  bool gives_positions = false;

  bool is_extreme() const { return reduction == Reduction::Max || reduction == Reduction::Min; }
};

constexpr Kind kSum{"jagged::sum", Reduction::Sum, [](const Tensor& x) { return x.sum(0); }};
constexpr Kind kMean{"jagged::mean", Reduction::Mean, [](const Tensor& x) { return x.mean(0); }};
constexpr Kind kProd{"jagged::prod", Reduction::Prod, [](const Tensor& x) { return x.prod(0); }};
constexpr Kind kMax{"jagged::amax", Reduction::Max, [](const Tensor& x) { return x.amax(0); }};
constexpr Kind kMin{"jagged::amin", Reduction::Min, [](const Tensor& x) { return x.amin(0); }};
constexpr Kind kArgMax{"jagged::argmax", Reduction::Max,
                       [](const Tensor& x) { return x.argmax(0); }, true};
constexpr Kind kArgMin{"jagged::argmin", Reduction::Min,
                       [](const Tensor& x) { return x.argmin(0); }, true};

void run_kernel(const Backend& backend, const Kind& kind, const Sequences& sequences,
                const Tensor& values, const Tensor& out) {
  if (rows_are_innermost(values) && values.size(0) > 4 * sequences.count()) {
    const Tensor flat = values.movedim(0, -1).flatten();
    const RaggednessPtr columns =
        raggedness_over(sequences.offsets(), values)->tiled(flat.size(0) / values.size(0));
    const Tensor results = at::empty({out.numel()}, out.options());
    run_kernel(backend, kind, Sequences(backend, kind.name, columns->offsets(), flat), flat,
               results);
    out.movedim(0, -1).copy_(results.view(out.movedim(0, -1).sizes()));
    return;
  }
  const Tensor x = kernel_input(values);
  if (kind.gives_positions) {
    return backend.kernels->arg_extreme(sequences.kernel_rows(x), kind.reduction == Reduction::Max,
                                        x.const_data_ptr(), out.data_ptr<int64_t>());
  }
  const Tensor wide = out.scalar_type() == x.scalar_type() ? out : new_like(out, at::kLong);
  backend.kernels->reduce(sequences.kernel_rows(x), kind.reduction, x.const_data_ptr(),
                          wide.data_ptr());
  if (!wide.is_same(out)) {
    out.copy_(wide);
  }
}

Tensor reduce(const Backend& backend, const Kind& kind, const Tensor& values, const Tensor& offsets,
              Fill fill) {
  const Sequences sequences(backend, kind.name, offsets, values);
  const bool integral = at::isIntegralType(values.scalar_type(), true);
  TORCH_CHECK(kind.reduction != Reduction::Mean || !integral, kind.name,
              ": values must be floating point or complex, but got ", values.scalar_type());
  TORCH_CHECK(!kind.is_extreme() || !values.is_complex(), kind.name,
              ": values must be real, but got ", values.scalar_type());
  const bool as_int64 = kind.gives_positions || (integral && !kind.is_extreme());
  Tensor out = new_rows(values, {sequences.batch()}, as_int64 ? at::kLong : values.scalar_type());
  if (kind.is_extreme() && !fill) {
    sequences.require_at_least(1);
  }
  if (is_complete(out)) {
    return out;
  }
  if (backend.has_kernel(values)) {
    run_kernel(backend, kind, sequences, values, out);
  } else {
    sequences.fill_rows(out, [&](int64_t i) {
      return kind.is_extreme() && sequences.length(i) == 0 ? out.new_zeros({})
                                                           : kind.dense(sequences.slice(values, i));
    });
  }
  return fill ? out.masked_fill_(as_column(sequences.lengths() == 0, out.dim()), *fill) : out;
}

template <const Kind& kKind>
Tensor reduce_as(const Backend& backend, const Tensor& values, const Tensor& offsets, Fill fill) {
  return reduce(backend, kKind, values, offsets, fill);
}

Tensor spread(const Recorded& r, const Tensor& per_sequence) {
  return prim::broadcast(per_sequence, r[1], r.shapes[0][0]);
}

Gradients sum_derivative(const Recorded& r) {
  return {spread(r, r.grad)};
}

Gradients mean_derivative(const Recorded& r) {
  // A length can be too large for a half type.
  const Tensor wide = cast(r.grad, at::toOpMathType(r.grad.scalar_type()));
  return {spread(
      r, cast(wide / as_column(lengths_of(r[1]).clamp_min(1), wide.dim()), r.grad.scalar_type()))};
}

// The product of all the other rows, with no division by a row that may be zero.
Gradients prod_derivative(const Recorded& r) {
  const Tensor& values = r[0];
  const RaggednessPtr rows = raggedness_over(r[1], values);
  const Tensor last = rows->positions() == rows->spread(rows->lengths() - 1);
  const Tensor before = previous_rows(prim::cumprod(values, r[1]), r[1], 1);
  const Tensor seed = spread(r, r.grad).masked_fill(as_column(~last, values.dim()), 0);
  return {before.conj() * prim::general_recurrence(values.conj(), seed, r[1], true, false)};
}

// Ties share the gradient equally.
Gradients extreme_derivative(const Recorded& r) {
  const Tensor chosen =
      cast(r[0] == spread(r, r.results[0]), at::toOpMathType(r.grad.scalar_type()));
  const Tensor share = r.grad / prim::sum(chosen, r[1], 1);
  return {cast(prim::mul(chosen, share, r[1]), r.grad.scalar_type())};
}

} // namespace

std::vector<Definition> reduce_primitives() {
  const char* signature = "(Tensor values, Tensor offsets, Scalar? fill=None) -> Tensor";
  return {
      define(prim::sum, signature, reduce_as<kSum>, {sum_derivative}, Trait::ByColumns),
      define(prim::mean, signature, reduce_as<kMean>, {mean_derivative}, Trait::ByColumns),
      define(prim::prod, signature, reduce_as<kProd>, {prod_derivative, Keep::Inputs},
             Trait::ByColumns),
      define(prim::amax, signature, reduce_as<kMax>, {extreme_derivative, Keep::Both},
             Trait::ByColumns),
      define(prim::amin, signature, reduce_as<kMin>, {extreme_derivative, Keep::Both},
             Trait::ByColumns),
      define(prim::argmax, signature, reduce_as<kArgMax>, {}, Trait::ByColumns),
      define(prim::argmin, signature, reduce_as<kArgMin>, {}, Trait::ByColumns),
  };
}

} // namespace jagged
