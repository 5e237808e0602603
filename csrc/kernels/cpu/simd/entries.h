// The kernels of this folder, for the instruction set being compiled. kernels.h describes them.
#pragma once

#include "kernels/cpu/kernels.h"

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
void take_ranges(const Rows&, const int64_t* starts, const void* source, void* out);
void put_ranges(const Rows&, const int64_t* starts, const void* x, const void* filler,
                int64_t out_rows, void* out);
void broadcast(const Rows&, const void* source, void* out);
void interleave(const Rows&, std::span<const Piece> pieces, void* out);

} // namespace jagged::kernels::cpu::CPU_CAPABILITY
