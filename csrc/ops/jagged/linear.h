// Linear layers on the CPU, with the bias added while the result is still in registers.
#pragma once

#include "core/op_handle.h"
#include "kernels/cpu/linear.h"

namespace jagged {
namespace prim {

// (..., K), (N, K) and (N) -> (..., N)
inline constinit const Primitive<Tensor(In x, In weight, const OptionalTensor& bias)> linear{
    "_linear"};

} // namespace prim

// Whether the kernel of prim::linear may stand for ATen's product of these dense tensors.
bool fits_linear_kernel(const Tensor& x, const Tensor& weight, const Tensor& bias);
// Whether it is also faster on them than ATen's linear.
bool linear_kernel_pays(const Tensor& x, const Tensor& weight, const Tensor& bias);
// The same for the fake tensors of a tracer, whose graph will run on a batch's rows.
bool linear_kernel_will_pay(const Tensor& x, const Tensor& weight, const Tensor& bias);

kernels::cpu::Activation activation_named(std::string_view op, std::string_view name);

struct Definition;
std::vector<Definition> linear_primitives();

} // namespace jagged
