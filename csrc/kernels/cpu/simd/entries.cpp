#include "kernels/cpu/simd/entries.h"

namespace jagged::kernels::cpu::CPU_CAPABILITY {

// constinit: code that ran at load time could use instructions that this CPU lacks.
extern constinit const Kernels kKernels = entries();

} // namespace jagged::kernels::cpu::CPU_CAPABILITY
