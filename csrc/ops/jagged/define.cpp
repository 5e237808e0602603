#include "ops/jagged/define.h"

#include <ATen/autocast_mode.h>

namespace jagged {
namespace {

using torch::jit::Stack;

void decompose(const c10::OperatorHandle& op, Stack* stack) {
  op.callBoxedForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd, *stack);
}

template <c10::DeviceType kDevice>
void cast_lower(const c10::OperatorHandle& op, Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard off(
      at::autocast::get_autocast_dispatch_key_from_device_type(kDevice));
  const std::vector<c10::Argument>& declared = op.schema().arguments();
  for (size_t i = 0; IValue& argument : std::span(*stack).last(declared.size())) {
    if (!declared[i++].kwarg_only() && argument.isTensor()) {
      argument = at::autocast::cached_cast(at::autocast::get_autocast_dtype(kDevice),
                                           argument.toTensor(), kDevice);
    }
  }
  op.callBoxed(stack);
}

} // namespace

void declare(torch::Library& library, const prim::Handle& op, const std::string& signature,
             Trait trait) {
  std::vector tags{at::Tag::pt2_compliant_tag};
  if (trait == Trait::MayWait) {
    tags.push_back(at::Tag::cudagraph_unsafe);
  }
  library.def((op.name() + signature).c_str(), std::as_const(tags));
  if (trait == Trait::AutocastsLower) {
    library.impl(op.name(), c10::DispatchKey::AutocastCPU,
                 torch::CppFunction::makeFromBoxedFunction<cast_lower<at::kCPU>>());
    library.impl(op.name(), c10::DispatchKey::AutocastCUDA,
                 torch::CppFunction::makeFromBoxedFunction<cast_lower<at::kCUDA>>());
  }
}

void define_composite(torch::Library& library, const prim::Handle& op, const char* signature,
                      torch::CppFunction&& implementation, Trait trait) {
  declare(library, op, signature, trait);
  library.impl(op.name(), c10::DispatchKey::CompositeImplicitAutograd, std::move(implementation));
  library.impl(op.name(), c10::DispatchKey::FuncTorchDynamicLayerFrontMode,
               torch::CppFunction::makeFromBoxedFunction<decompose>());
}

} // namespace jagged
