// A torch device whose jagged kernels are the emulated CUDA ones, and whose ATen ops are the CPU's.
//
// As a GPU does, it refuses operands on the CPU. It counts the times that the host would wait.
#include "kernels/cuda/kernels.h"
#include "kernels/cuda/runtime.h"
#include "ops/jagged/library.h"

#include <ATen/EmptyTensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <c10/core/CPUAllocator.h>
#include <c10/util/ScopeExit.h>

#include <set>

namespace emulator {
namespace {

using at::Tensor;
using torch::jit::Stack;

constexpr c10::DeviceType kType = c10::kPrivateUse1;
constexpr c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);
const c10::Device kDevice(kType, 0);

std::atomic<int64_t> waits = 0;
thread_local bool in_fallback = false;

struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return kType; }
  c10::Device exchangeDevice(c10::Device) const override { return kDevice; }
  c10::Device getDevice() const override { return kDevice; }
  void setDevice(c10::Device) const override {}
  void uncheckedSetDevice(c10::Device) const noexcept override {}
  c10::Stream getStream(c10::Device) const noexcept override {
    return c10::Stream(c10::Stream::DEFAULT, kDevice);
  }
  c10::Stream exchangeStream(c10::Stream stream) const noexcept override { return stream; }
  c10::DeviceIndex deviceCount() const noexcept override { return 1; }
  void record(void**, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
  void synchronizeDevice(c10::DeviceIndex) const override {}
};
C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

struct Memory final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    c10::DataPtr memory = c10::GetCPUAllocator()->allocate(bytes);
    std::fill_n(static_cast<char*>(memory.get()), bytes, -1);
    memory.unsafe_set_device(kDevice);
    return memory;
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
} memory;

// Ordinary memory, which is known by its addresses.
struct PinnedMemory final : c10::Allocator {
  static inline std::mutex mutex;
  static inline std::set<const void*> addresses;

  c10::DataPtr allocate(size_t bytes) override {
    const std::scoped_lock lock(mutex);
    void* data = std::malloc(bytes);
    addresses.insert(data);
    return {data, data, release, at::kCPU};
  }
  static void release(void* data) {
    const std::scoped_lock lock(mutex);
    addresses.erase(data);
    std::free(data);
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
} pinned;

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned; }
  bool isPinnedPtr(const void* data) const override {
    const std::scoped_lock lock(PinnedMemory::mutex);
    return PinnedMemory::addresses.contains(data);
  }
} hooks;

Tensor empty(at::IntArrayRef size, std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
             std::optional<at::Device>, std::optional<bool>,
             std::optional<at::MemoryFormat> format) {
  return at::detail::empty_generic(size, &memory, kKeys, c10::dtype_or_default(dtype), format);
}

Tensor empty_strided(at::IntArrayRef size, at::IntArrayRef stride,
                     std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
                     std::optional<at::Device>, std::optional<bool>) {
  return at::detail::empty_strided_generic(size, stride, &memory, kKeys,
                                           c10::dtype_or_default(dtype));
}

Tensor cpu_alias(const Tensor& tensor) {
  Tensor alias = at::from_blob(const_cast<void*>(tensor.const_data_ptr()), tensor.sizes(),
                               tensor.strides(), tensor.options().device(at::kCPU));
  alias._set_conj(tensor.is_conj());
  alias._set_neg(tensor.is_neg());
  return alias;
}

Tensor copy_from(const Tensor& from, const Tensor& to, bool non_blocking) {
  const bool crosses = from.device() != to.device() && from.numel() > 0;
  waits += !in_fallback && crosses && (to.is_cpu() || !non_blocking);
  cpu_alias(to).copy_(cpu_alias(from));
  return to;
}

Tensor copy_and_resize(const Tensor& from, const Tensor& to) {
  return copy_from(from, to.sizes() == from.sizes() ? to : to.resize_(from.sizes()), false);
}

// For ops that only change a tensor's shape or storage, whose CPU kernels serve any device.
void as_on_cpu(const c10::OperatorHandle& op, Stack* stack) {
  op.callBoxedForDispatchKey(c10::DispatchKey::CPU, *stack);
}

bool waits_on_a_gpu(const std::string& name, at::ArrayRef<c10::IValue> arguments) {
  static const std::set<std::string> kAlways{
      "aten::_local_scalar_dense", "aten::bincount", "aten::equal",
      "aten::masked_select",       "aten::nonzero",  "aten::_unique2"};
  const auto is_mask = [](const c10::IValue& index) {
    return index.isTensor() && index.toTensor().defined() &&
           index.toTensor().scalar_type() == at::kBool;
  };
  return kAlways.contains(name) ||
         (name == "aten::repeat_interleave" && arguments.back().isNone()) ||
         (name == "aten::index" && std::ranges::any_of(arguments[1].toListRef(), is_mask));
}

void fall_back(const c10::OperatorHandle& op, Stack* stack) {
  const auto arguments = torch::jit::last(*stack, op.schema().arguments().size());
  const auto check = [&](const c10::IValue& value) {
    TORCH_CHECK(!value.isTensor() || !value.toTensor().defined() || !value.toTensor().is_cpu() ||
                    value.toTensor().dim() == 0,
                op.operator_name(), ": expected all tensors on one device, but one is on the CPU");
  };
  for (const c10::IValue& argument : arguments) {
    argument.isTensorList() ? void(std::ranges::for_each(argument.toListRef(), check))
                            : check(argument);
  }
  waits += !in_fallback && waits_on_a_gpu(op.schema().name(), arguments);
  const auto restore =
      c10::make_scope_exit([before = std::exchange(in_fallback, true)] { in_fallback = before; });
  at::native::cpu_fallback(op, stack);
}

// For ops that ATen prepares, or chooses a backend for, by the device.
void fall_back_contiguous(const c10::OperatorHandle& op, Stack* stack) {
  for (c10::IValue& argument : std::span(*stack).last(op.schema().arguments().size())) {
    if (argument.isTensor() && argument.toTensor().defined()) {
      argument = argument.toTensor().contiguous();
    }
  }
  fall_back(op, stack);
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  c10::SetAllocator(kType, &memory);
  at::RegisterPrivateUse1HooksInterface(&hooks);
  m.impl("empty.memory_format", empty);
  m.impl("empty_strided", empty_strided);
  m.impl("_copy_from", copy_from);
  m.impl("_copy_from_and_resize", copy_and_resize);
  for (const char* name : {"as_strided", "view", "_reshape_alias", "unfold", "view_as_real",
                           "view_as_complex", "resize_", "set_.source_Storage",
                           "set_.source_Storage_storage_offset", "set_.source_Tensor"}) {
    m.impl(name, torch::CppFunction::makeFromBoxedFunction<as_on_cpu>());
  }
  for (const char* name :
       {"convolution", "convolution_backward", "native_layer_norm", "native_layer_norm_backward",
        "native_group_norm", "native_group_norm_backward"}) {
    m.impl(name, torch::CppFunction::makeFromBoxedFunction<fall_back_contiguous>());
  }
}

// copy_from() takes lazily conjugated and negated tensors as they are.
void pass_copies_through(torch::Library& library) {
  for (const char* name : {"_copy_from", "_copy_from_and_resize"}) {
    library.impl(name, torch::CppFunction::makeFallthrough());
  }
}

TORCH_LIBRARY_IMPL(aten, Conjugate, m) {
  pass_copies_through(m);
}

TORCH_LIBRARY_IMPL(aten, Negative, m) {
  pass_copies_through(m);
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, m) {
  m.fallback(torch::CppFunction::makeFromBoxedFunction<fall_back>());
}

// Without its kernels, it stands for any other vendor's device.
void set_kernels_enabled(bool enabled) {
  static std::optional<torch::Library> library;
  library.reset();
  if (enabled) {
    const auto& kernels = jagged::kernels::cuda::kernels();
    library.emplace(torch::Library::IMPL, "jagged", c10::DispatchKey::PrivateUse1, __FILE__,
                    __LINE__);
    jagged::register_primitives(*library, {&kernels, &kernels});
  }
}

TORCH_LIBRARY(emulator, m) {
  set_kernels_enabled(true);
  m.def("set_kernels_enabled", set_kernels_enabled);
  m.def("waits", [] { return waits.load(); });
  m.def("set_capability", [](int64_t value) { capability = static_cast<int>(value); });
}

} // namespace
} // namespace emulator
