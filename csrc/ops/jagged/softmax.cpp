#include "ops/jagged/softmax.h"

#include "ops/jagged/broadcast.h"
#include "ops/jagged/define.h"
#include "ops/jagged/reduce.h"
#include "ops/jagged/sequences.h"

namespace jagged {
namespace {

template <bool kLog>
Tensor softmax(const Backend& backend, const Tensor& values, const Tensor& offsets) {
  constexpr const char* kOp = kLog ? "jagged::log_softmax" : "jagged::softmax";
  const Sequences sequences(backend, kOp, offsets, values);
  check_floating(kOp, values);
  Tensor out = new_like(values);
  if (is_complete(out)) {
    return out;
  }
  if (!backend.has_floating_kernel(values)) {
    return sequences.fill_sequences(out, [&](int64_t i) {
      return kLog ? sequences.slice(values, i).log_softmax(0)
                  : sequences.slice(values, i).softmax(0);
    });
  }
  backend.kernels->softmax(sequences.kernel_rows(values), kLog,
                           values.contiguous().const_data_ptr(), out.data_ptr());
  return out;
}

Tensor unfused_backward(const Tensor& grad, const Tensor& output, const Tensor& offsets, bool log) {
  if (log) {
    return grad - prim::mul(output.exp(), prim::sum(grad, offsets, std::nullopt), offsets);
  }
  return output * prim::sub(grad, prim::sum(grad * output, offsets, std::nullopt), offsets);
}

Tensor backward(const Backend& backend, const Tensor& grad, const Tensor& output,
                const Tensor& offsets, bool log) {
  constexpr const char* kOp = "jagged::_softmax_backward";
  const Sequences sequences(backend, kOp, offsets, output);
  check_floating(kOp, output);
  check_matches(kOp, "grad", grad, output.sym_sizes(), output);
  Tensor out = new_like(output);
  if (is_complete(out)) {
    return out;
  }
  if (!backend.has_floating_kernel(output)) {
    return out.copy_(unfused_backward(grad, output, offsets, log));
  }
  backend.kernels->softmax_backward(sequences.kernel_rows(output), log,
                                    grad.contiguous().const_data_ptr(),
                                    output.contiguous().const_data_ptr(), out.data_ptr());
  return out;
}

template <bool kLog>
Gradients derivative(const Recorded& r) {
  return {r.is_differentiated ? unfused_backward(r.grad, r.results[0], r[1], kLog)
                              : prim::softmax_backward(r.grad, r.results[0], r[1], kLog)};
}

} // namespace

std::vector<Definition> softmax_primitives() {
  const char* signature = "(Tensor values, Tensor offsets) -> Tensor";
  return {
      define(prim::softmax, signature, softmax<false>, {derivative<false>, Keep::Results},
             Trait::ByColumns),
      define(prim::log_softmax, signature, softmax<true>, {derivative<true>, Keep::Results},
             Trait::ByColumns),
      define(prim::softmax_backward,
             "(Tensor grad, Tensor output, Tensor offsets, bool log) -> Tensor", backward, {},
             Trait::ByColumns),
  };
}

} // namespace jagged
