#include "kernels/cpu/simd/entries.h"

namespace jagged::kernels::cpu::CPU_CAPABILITY {

// constinit: code that ran at load time could use instructions that this CPU lacks.
extern constinit const VectorKernels kKernels{
    reduce,        combine,   softmax,   softmax_backward,   norm,
    norm_backward, matmul,    attention, attention_backward, take_ranges,
    put_ranges,    broadcast, interleave};

} // namespace jagged::kernels::cpu::CPU_CAPABILITY
