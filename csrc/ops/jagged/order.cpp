#include "ops/jagged/order.h"

#include "ops/jagged/define.h"
#include "ops/jagged/sequences.h"

namespace jagged {
namespace {

Sequences ordered(const Backend& backend, const char* op, const Tensor& values,
                  const Tensor& offsets) {
  Sequences sequences(backend, op, offsets, values);
  TORCH_CHECK(!values.is_complex(), op, ": values must be real, but got ", values.scalar_type());
  return sequences;
}

// The CUDA kernel keeps positions in 32 bits.
bool has_sort_kernel(const Backend& backend, const Sequences& sequences, const Tensor& values) {
  return backend.has_kernel(values) &&
         (values.is_cpu() || sequences.longest() <= std::numeric_limits<int32_t>::max());
}

Tensor argsort(const Backend& backend, const Tensor& values, const Tensor& offsets,
               bool descending) {
  const Sequences sequences = ordered(backend, "jagged::argsort", values, offsets);
  Tensor out = new_like(values, at::kLong);
  if (is_complete(out)) {
    return out;
  }
  if (!has_sort_kernel(backend, sequences, values)) {
    return sequences.fill_sequences(
        out, [&](int64_t i) { return sequences.slice(values, i).argsort(true, 0, descending); });
  }
  const Tensor x = kernel_input(values);
  backend.kernels->argsort(sequences.kernel_rows(x), descending, -1, x.const_data_ptr(),
                           out.data_ptr<int64_t>());
  return out;
}

Tensor argtopk(const Backend& backend, const Tensor& values, const Tensor& offsets, SymInt k,
               bool largest) {
  const Sequences sequences = ordered(backend, "jagged::_argtopk", values, offsets);
  TORCH_CHECK(expect(k.sym_ge(0)), "jagged::_argtopk: k must not be negative, but got ", k);
  if (!is_opaque(values)) {
    sequences.require_at_least(k.expect_int());
  }
  Tensor out = new_rows(values, {sequences.batch(), k}, at::kLong);
  if (is_complete(out)) {
    return out;
  }
  if (!has_sort_kernel(backend, sequences, values)) {
    return sequences.fill_rows(out, [&](int64_t i) {
      return std::get<1>(sequences.slice(values, i).topk(out.size(1), 0, largest));
    });
  }
  const Tensor x = kernel_input(values);
  backend.kernels->argsort(sequences.kernel_rows(x), largest, out.size(1), x.const_data_ptr(),
                           out.data_ptr<int64_t>());
  return out;
}

Tensor running_extreme(const Backend& backend, const Tensor& values, const Tensor& offsets,
                       bool largest) {
  const Sequences sequences = ordered(backend, "jagged::_running_extreme", values, offsets);
  Tensor out = new_like(values, at::kLong);
  if (is_complete(out)) {
    return out;
  }
  if (!backend.has_kernel(values)) {
    return sequences.fill_sequences(out, [&](int64_t i) {
      return std::get<1>(largest ? sequences.slice(values, i).cummax(0)
                                 : sequences.slice(values, i).cummin(0));
    });
  }
  const Tensor x = kernel_input(values);
  backend.kernels->running_arg_extreme(sequences.kernel_rows(x), largest, x.const_data_ptr(),
                                       out.data_ptr<int64_t>());
  return out;
}

} // namespace

std::vector<Definition> order_primitives() {
  return {
      define(prim::argsort, "(Tensor values, Tensor offsets, bool descending=False) -> Tensor",
             argsort, {}, Trait::ByColumns),
      define(prim::argtopk, "(Tensor values, Tensor offsets, SymInt k, bool largest) -> Tensor",
             argtopk, {}, Trait::ByColumns),
      define(prim::running_extreme, "(Tensor values, Tensor offsets, bool largest) -> Tensor",
             running_extreme, {}, Trait::ByColumns),
  };
}

} // namespace jagged
