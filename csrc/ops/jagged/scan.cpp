#include "ops/jagged/scan.h"

#include "ops/jagged/define.h"
#include "ops/jagged/rows.h"
#include "ops/jagged/sequences.h"

namespace jagged {
namespace {

using kernels::Scan;

template <Scan kKind>
Tensor scan(const Backend& backend, const Tensor& values, const Tensor& offsets) {
  constexpr const char* kOp = kKind == Scan::Sum    ? "jagged::cumsum"
                              : kKind == Scan::Prod ? "jagged::cumprod"
                                                    : "jagged::logcumsumexp";
  const Sequences sequences(backend, kOp, offsets, values);
  if (kKind == Scan::LogSumExp) {
    check_floating(kOp, values);
  }
  Tensor out = new_like(
      values, at::isIntegralType(values.scalar_type(), true) ? at::kLong : values.scalar_type());
  if (is_complete(out)) {
    return out;
  }
  if (!backend.has_kernel(values)) {
    return sequences.fill_sequences(out, [&](int64_t i) {
      const Tensor x = sequences.slice(values, i);
      return kKind == Scan::Sum    ? x.cumsum(0)
             : kKind == Scan::Prod ? x.cumprod(0)
                                   : x.logcumsumexp(0);
    });
  }
  backend.kernels->scan(sequences.kernel_rows(out), kKind, kernel_input(values).const_data_ptr(),
                        out.data_ptr());
  return out;
}

Tensor general_recurrence(const Backend& backend, const Tensor& a, const Tensor& b,
                          const Tensor& offsets, bool transposed, bool reverse) {
  constexpr const char* kOp = "jagged::recurrence";
  const Sequences sequences(backend, kOp, offsets, b);
  // One row of gains may serve all rows.
  const bool for_each_row = a.dim() == 0 || !known_equal(a.sym_size(0), 1);
  const SymShape shape = concat({for_each_row ? b.sym_size(0) : 1}, b.sym_sizes().slice(1));
  check_matches(kOp, "a", a, shape, b);
  Tensor out = new_like(b);
  if (is_complete(out)) {
    return out;
  }
  const bool backwards = transposed != reverse;
  if (backend.has_floating_kernel(b)) {
    const Tensor gains = a.contiguous();
    backend.kernels->recurrence(sequences.kernel_rows(b),
                                {gains.const_data_ptr(), backwards, transposed, for_each_row},
                                b.contiguous().const_data_ptr(), out.data_ptr());
    return out;
  }
  // Each round doubles the distance that a row has heard from.
  const RaggednessPtr rows = raggedness_over(offsets, b);
  const Tensor behind =
      backwards ? rows->spread(rows->lengths() - 1) - rows->positions() : rows->positions();
  const int64_t direction = backwards ? -1 : 1;
  Tensor gain = transposed ? a.roll(direction, 0) : a;
  out.copy_(b);
  for (int64_t distance = 1; distance < rows->facts().longest; distance *= 2) {
    const int64_t shift = direction * distance;
    out += (gain * out.roll(shift, 0)).masked_fill_(as_column(behind < distance, b.dim()), 0);
    gain = gain * gain.roll(shift, 0);
  }
  return out;
}

Tensor recurrence(const Tensor& a, const Tensor& b, const Tensor& offsets, bool reverse) {
  constexpr const char* kOp = "jagged::recurrence";
  check_dense(kOp, "a", a, 0);
  check_dense(kOp, "b", b);
  TORCH_CHECK(at::is_expandable_to(a.sym_sizes(), b.sym_sizes()), kOp,
              ": a must broadcast to the shape of b, ", b.sym_sizes(), ", but has shape ",
              a.sym_sizes());
  const bool for_each_row = a.dim() == b.dim() && !known_equal(a.sym_size(0), 1);
  const SymShape shape = concat({for_each_row ? b.sym_size(0) : 1}, b.sym_sizes().slice(1));
  const at::ScalarType dtype = at::result_type(a, b);
  // A number keeps its precision, as in a dense product: the steps would multiply its rounding.
  const at::ScalarType wide = a.dim() == 0 && a.dtype() != dtype ? at::toOpMathType(dtype) : dtype;
  return cast(prim::general_recurrence(
                  a.to(a.dim() == 0 ? b.device() : a.device(), wide).expand_symint(shape),
                  cast(b, wide), offsets, false, reverse),
              dtype);
}

Gradients recurrence_derivative(const Recorded& r) {
  const bool transposed = r.arguments[3].toBool();
  const bool reverse = r.arguments[4].toBool();
  const Tensor for_b = prim::general_recurrence(r[0].conj(), r.grad, r[2], !transposed, reverse);
  if (!r.wanted[0]) {
    return {Tensor(), for_b};
  }
  const Tensor y = r.results[0].conj();
  const Tensor for_a = transposed ? y * previous_rows(for_b, r[2], 0, reverse)
                                  : for_b * previous_rows(y, r[2], 0, reverse);
  return {known_equal(r.shapes[0][0], 1) ? for_a.sum(0, true) : for_a, for_b};
}

// y[t] = a[t + 1] * y[t + 1] + b[t]
Tensor carried_back(const Tensor& a, const Tensor& b, const Tensor& offsets) {
  return prim::general_recurrence(a, b, offsets, true, false);
}

Gradients cumsum_derivative(const Recorded& r) {
  return {carried_back(new_rows(r.grad, {1}).fill_(1), r.grad, r[1])};
}

Gradients cumprod_derivative(const Recorded& r) {
  return {previous_rows(r.results[0], r[1], 1).conj() * carried_back(r[0].conj(), r.grad, r[1])};
}

Gradients logcumsumexp_derivative(const Recorded& r) {
  const at::ScalarType wide = at::toOpMathType(r.grad.scalar_type());
  constexpr double kNothing = -std::numeric_limits<double>::infinity();
  const Tensor y = cast(r.results[0], wide);
  // Rows that total nothing so far pass on no gradient, where -inf less -inf would give NaN.
  const Tensor finite = y.masked_fill(y == kNothing, 0);
  const Tensor decay = (previous_rows(y, r[1], kNothing) - finite).exp();
  return {cast((r[0] - finite).exp() * carried_back(decay, cast(r.grad, wide), r[1]),
               r.grad.scalar_type())};
}

} // namespace

std::vector<Definition> scan_primitives() {
  const char* signature = "(Tensor values, Tensor offsets) -> Tensor";
  return {
      define(prim::cumsum, signature, scan<Scan::Sum>, {cumsum_derivative}, Trait::ByColumns),
      define(prim::cumprod, signature, scan<Scan::Prod>, {cumprod_derivative, Keep::Both},
             Trait::ByColumns),
      define(prim::logcumsumexp, signature, scan<Scan::LogSumExp>,
             {logcumsumexp_derivative, Keep::Both}, Trait::ByColumns),
      define(prim::general_recurrence,
             "(Tensor a, Tensor b, Tensor offsets, bool transposed, bool reverse=False) -> Tensor",
             general_recurrence, {recurrence_derivative, Keep::Both}),
  };
}

TORCH_LIBRARY_FRAGMENT(jagged, m) {
  compose(m, prim::recurrence, "(Tensor a, Tensor b, Tensor offsets, bool reverse=False) -> Tensor",
          recurrence);
}

} // namespace jagged
