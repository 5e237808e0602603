// The kernels of this folder, for the instruction set being compiled. kernels.h describes them.
#pragma once

#include "kernels/arguments.h"

namespace jagged::kernels::cpu::CPU_CAPABILITY {

void reduce(const Rows&, Reduction, const void* x, void* out);
void combine(const Rows&, Arithmetic, const void* x, const void* operand, void* y);
void softmax(const Rows&, bool log, const void* x, void* y);
void softmax_backward(const Rows&, bool log, const void* dy, const void* y, void* dx);
void norm(const Rows&, bool centred, double eps, const void* x, void* y);
void norm_backward(const Rows&, bool centred, double eps, const void* dy, const void* x, void* dx);
void matmul(const GroupedMatmul&);
void attention(const Attention&);
void attention_backward(const Attention&, const AttentionGradients&);

} // namespace jagged::kernels::cpu::CPU_CAPABILITY
