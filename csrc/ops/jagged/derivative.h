// A primitive's derivative, and the autograd kernel that makes reverse and forward mode from it.
#pragma once

#include "core/op_handle.h"

namespace jagged {

using Gradients = std::vector<Tensor>;

// What a derivative knows of the call. Arguments go by position, with lists of tensors laid out
// flat.
struct Recorded {
  Tensor grad;        // of the first result
  Tensor second_grad; // With a second result, either of the two may be undefined.
  std::vector<IValue> arguments;
  std::vector<SymShape> shapes;
  std::vector<bool> wanted;
  std::vector<Tensor> results;
  // Whether the gradients must be differentiable in their turn.
  bool is_differentiated = false;

  const Tensor& operator[](size_t i) const { return arguments[i].toTensor(); }
  OptionalTensor optional(size_t i) const { return arguments[i].toOptional<Tensor>(); }
};

// Which differentiable tensors the derivative reads. All other arguments are always kept.
// With Factors, each of the first two is kept if the other needs a gradient.
enum class Keep : uint8_t { Nothing = 0, Inputs = 1, Results = 2, Both = 3, Factors = 4 };

struct Derivative {
  // The gradients of the leading arguments.
  Gradients (*compute)(const Recorded&) = nullptr;
  Keep keep = Keep::Nothing;
  bool has_second_result = false; // that is differentiable
  // Differentiable gradients cost much more, and read no results. So they are computed only if a
  // second derivative is taken.
  bool is_lazy = false;
};

torch::CppFunction autograd_kernel(Derivative derivative);

// An alias or a copy that a nested call of autograd can take for an input of its own.
Tensor as_input(const Tensor& x);

} // namespace jagged
