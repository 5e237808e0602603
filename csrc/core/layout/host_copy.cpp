#include "core/layout/host_copy.h"

#include "core/lazy.h"

#include <c10/core/impl/TorchDispatchModeTLS.h>

namespace jagged {
namespace {

struct Known final : c10::BackendMeta {
  Lazy<Tensor> host;
  // The rows that it was validated for, and its version then.
  mutable std::atomic<int64_t> rows = -1, version = 0;
};

const Known* known_of(const Tensor& vector) {
  return dynamic_cast<const Known*>(
      without_derivatives(vector).unsafeGetTensorImpl()->get_backend_meta());
}

Tensor read(const Tensor& vector) {
  const bool ready = vector.is_cpu() && vector.scalar_type() == at::kLong && vector.is_contiguous();
  return layout_vector(ready ? vector : vector.to(at::kCPU, at::kLong).contiguous());
}

} // namespace

Tensor owned(const Tensor& given) {
  const Tensor& vector = layout_vector(given);
  if (!vector.defined() || is_opaque(vector) || is_owned(vector)) {
    return vector;
  }
  Tensor own = vector.is_cpu() ? vector : Tensor(vector.tensor_data());
  own.unsafeGetTensorImpl()->set_backend_meta(c10::make_intrusive<Known>());
  return own;
}

bool is_owned(const Tensor& vector) {
  return known_of(vector) != nullptr;
}

bool is_validated(const Tensor& offsets, int64_t rows) {
  const Known* known = known_of(offsets);
  return known != nullptr && rows >= 0 && known->rows == rows &&
         known->version == version_of(offsets);
}

void mark_validated(const Tensor& offsets, int64_t rows) {
  if (const Known* known = known_of(offsets)) {
    known->version = version_of(offsets);
    known->rows = rows;
  }
}

Tensor upload(const Tensor& host_vector, at::Device device) {
  if (device.is_cpu()) {
    return host_vector;
  }
  const c10::InferenceMode normal(false);
  // Only from pinned memory is a copy sure not to wait.
  const Tensor source = device.is_cuda() ? host_vector.pin_memory() : host_vector;
  Tensor copy = owned(source.to(device, at::kLong, /*non_blocking=*/true));
  if (const Known* known = known_of(copy)) {
    known->host.get([&] { return read(host_vector); });
  }
  return copy;
}

Tensor on_host(const Tensor& vector) {
  const Known* known = vector.is_cpu() ? nullptr : known_of(vector);
  return known == nullptr ? read(vector) : known->host.get([&] { return read(vector); });
}

Tensor known_on_host(const Tensor& vector) {
  if (vector.is_cpu()) {
    return read(vector);
  }
  const Known* known = known_of(vector);
  return known != nullptr && known->host.is_made() ? on_host(vector) : Tensor();
}

Tensor to_check(const Tensor& vector) {
  const Tensor host = vector.is_cpu() || is_watched() ? Tensor() : known_on_host(vector);
  return host.defined() ? host : vector;
}

Tensor derived(const Tensor& vector, c10::function_ref<Tensor(const Tensor&)> f) {
  const Tensor host = to_check(vector);
  return host.is_same(vector) ? f(vector) : upload(f(host), vector.device());
}

Tensor derived(const Tensor& a, const Tensor& b,
               c10::function_ref<Tensor(const Tensor&, const Tensor&)> f) {
  const Tensor host_a = to_check(a), host_b = to_check(b);
  return host_a.is_same(a) || host_b.is_same(b) ? f(a, b) : upload(f(host_a, host_b), a.device());
}

bool is_watched() {
  return c10::impl::TorchDispatchModeTLS::stack_len() > 0;
}

} // namespace jagged
