// How a primitive is defined: its schema, one implementation, and its derivative.
//
// The implementation checks its arguments, allocates the result, and stops at that point for meta
// and fake tensors. Otherwise it runs a kernel of its backend or, if that has none, ATen ops.
#pragma once

#include "ops/jagged/backend.h"
#include "ops/jagged/derivative.h"

namespace jagged {

enum class Trait : uint8_t {
  None,
  // It may make the host wait for a device, which a CUDA graph cannot capture.
  MayWait,
  // Under autocast its floating arguments are cast to the lower precision, as matmul's are.
  // Keyword-only ones are options, and keep their precision.
  AutocastsLower,
  // It treats each column of its operands alone; see mapping.h.
  ByColumns,
};

// library.cpp registers these.
struct Definition {
  const prim::Handle* op;
  std::string signature;
  std::function<torch::CppFunction(const Backend&)> kernel_for;
  Derivative derivative;
  Trait trait = Trait::None;
};

template <class Result, class First, class... Rest>
Definition define(const prim::Primitive<Result(First, Rest...)>& op, const char* signature,
                  std::type_identity_t<Result(const Backend&, First, Rest...)>* implementation,
                  Derivative derivative = {}, Trait trait = Trait::None) {
  const auto kernel_for = [implementation](const Backend& backend) {
    return torch::CppFunction([implementation, backend](First first, Rest... rest) -> Result {
      const c10::OptionalDeviceGuard guard(backend.device_to_guard(first));
      return implementation(backend, first, std::forward<Rest>(rest)...);
    });
  };
  return {&op, signature, kernel_for, derivative, trait};
}

void declare(torch::Library& library, const prim::Handle& op, const std::string& signature,
             Trait trait);

// An op made of other primitives, whose derivatives it gets.
void define_composite(torch::Library& library, const prim::Handle& op, const char* signature,
                      torch::CppFunction&& implementation, Trait trait = Trait::None);

template <class Signature>
void compose(torch::Library& library, const prim::Primitive<Signature>& op, const char* signature,
             std::type_identity_t<Signature>* implementation) {
  define_composite(library, op, signature, torch::CppFunction(implementation));
}

} // namespace jagged
