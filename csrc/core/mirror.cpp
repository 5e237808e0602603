#include "core/mirror.h"

#include "core/lazy.h"

#include <c10/core/impl/TorchDispatchModeTLS.h>

namespace jagged {
namespace {

struct Mirror final : c10::BackendMeta {
  Lazy<Tensor> host;
};

const Mirror* mirror_of(const Tensor& vector) {
  return dynamic_cast<const Mirror*>(vector.unsafeGetTensorImpl()->get_backend_meta());
}

Tensor read(const Tensor& vector) {
  const bool ready = vector.is_cpu() && vector.scalar_type() == at::kLong && vector.is_contiguous();
  return ready ? vector : vector.to(at::kCPU, at::kLong).contiguous();
}

} // namespace

Tensor mirrored(const Tensor& vector) {
  if (!vector.defined() || vector.is_cpu() || is_opaque(vector) || mirror_of(vector) != nullptr) {
    return vector;
  }
  Tensor own = vector.tensor_data();
  own.unsafeGetTensorImpl()->set_backend_meta(c10::make_intrusive<Mirror>());
  return own;
}

Tensor upload(const Tensor& host_vector, at::Device device) {
  if (device.is_cpu()) {
    return host_vector;
  }
  const c10::InferenceMode normal(false);
  // Only from pinned memory is a copy sure not to wait.
  const Tensor source = device.is_cuda() ? host_vector.pin_memory() : host_vector;
  Tensor copy = mirrored(source.to(device, at::kLong, /*non_blocking=*/true));
  if (const Mirror* mirror = mirror_of(copy)) {
    mirror->host.get([&] { return read(host_vector); });
  }
  return copy;
}

Tensor on_host(const Tensor& vector) {
  const Mirror* mirror = vector.is_cpu() ? nullptr : mirror_of(vector);
  return mirror == nullptr ? read(vector) : mirror->host.get([&] { return read(vector); });
}

Tensor known_on_host(const Tensor& vector) {
  if (vector.is_cpu()) {
    return read(vector);
  }
  const Mirror* mirror = mirror_of(vector);
  return mirror != nullptr && mirror->host.is_made() ? on_host(vector) : Tensor();
}

Tensor derived(const Tensor& vector, c10::function_ref<Tensor(const Tensor&)> f) {
  const Tensor host = vector.is_cpu() || is_watched() ? Tensor() : known_on_host(vector);
  return host.defined() ? upload(f(host), vector.device()) : f(vector);
}

bool is_watched() {
  return c10::impl::TorchDispatchModeTLS::stack_len() > 0;
}

} // namespace jagged
