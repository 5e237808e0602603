#include "ops/jagged/norm.h"

#include "ops/jagged/broadcast.h"
#include "ops/jagged/define.h"
#include "ops/jagged/reduce.h"
#include "ops/jagged/sequences.h"

namespace jagged {
namespace {

// The same arithmetic from other primitives, on the elements laid flat.
class Unfused {
 public:
  Unfused(const Tensor& values, const Tensor& offsets, double eps, bool centred)
      : like_(values),
        offsets_(cast(offsets, at::kLong) * at::Scalar(product(values.sym_sizes().slice(1)))),
        centred_(centred) {
    const Tensor x = centre(flat(values));
    scale_ = (mean(x.square()) + eps).rsqrt();
    normalised_ = prim::mul(x, scale_, offsets_);
  }

  Tensor forward() const { return shaped(normalised_); }

  Tensor backward(const Tensor& grad) const {
    const Tensor g = flat(grad);
    return shaped(prim::mul(centre(g) - prim::mul(normalised_, mean(g * normalised_), offsets_),
                            scale_, offsets_));
  }

 private:
  static Tensor flat(const Tensor& x) {
    return cast(x, at::toOpMathType(x.scalar_type())).flatten();
  }
  Tensor shaped(const Tensor& x) const { return cast(x.view_as(like_), like_.scalar_type()); }
  Tensor mean(const Tensor& x) const { return prim::mean(x, offsets_, 1); }
  Tensor centre(const Tensor& x) const { return centred_ ? prim::sub(x, mean(x), offsets_) : x; }

  Tensor like_, offsets_, scale_, normalised_;
  bool centred_;
};

template <bool kCentred>
Tensor norm(const Backend& backend, const Tensor& values, const Tensor& offsets, double eps) {
  constexpr const char* kOp = kCentred ? "jagged::layer_norm" : "jagged::rms_norm";
  const Sequences sequences(backend, kOp, offsets, values);
  check_floating(kOp, values);
  Tensor out = new_like(values);
  if (is_complete(out)) {
    return out;
  }
  if (!backend.has_floating_kernel(values)) {
    return out.copy_(Unfused(values, offsets, eps, kCentred).forward());
  }
  backend.kernels->norm(sequences.kernel_rows(values), kCentred, eps,
                        values.contiguous().const_data_ptr(), out.data_ptr());
  return out;
}

Tensor backward(const Backend& backend, const Tensor& grad, const Tensor& values,
                const Tensor& offsets, double eps, bool centred) {
  constexpr const char* kOp = "jagged::_norm_backward";
  const Sequences sequences(backend, kOp, offsets, values);
  check_floating(kOp, values);
  check_matches(kOp, "grad", grad, values.sym_sizes(), values);
  Tensor out = new_like(values);
  if (is_complete(out)) {
    return out;
  }
  if (!backend.has_floating_kernel(values)) {
    return out.copy_(Unfused(values, offsets, eps, centred).backward(grad));
  }
  backend.kernels->norm_backward(sequences.kernel_rows(values), centred, eps,
                                 grad.contiguous().const_data_ptr(),
                                 values.contiguous().const_data_ptr(), out.data_ptr());
  return out;
}

template <bool kCentred>
Gradients derivative(const Recorded& r) {
  const double eps = r.arguments[2].toDouble();
  return {r.is_differentiated ? Unfused(r[0], r[1], eps, kCentred).backward(r.grad)
                              : prim::norm_backward(r.grad, r[0], r[1], eps, kCentred)};
}

} // namespace

std::vector<Definition> norm_primitives() {
  const char* signature = "(Tensor values, Tensor offsets, float eps=1e-05) -> Tensor";
  return {
      define(prim::layer_norm, signature, norm<true>, {derivative<true>, Keep::Inputs}),
      define(prim::rms_norm, signature, norm<false>, {derivative<false>, Keep::Inputs}),
      define(prim::norm_backward,
             "(Tensor grad, Tensor values, Tensor offsets, float eps, bool centred) -> Tensor",
             backward),
  };
}

} // namespace jagged
