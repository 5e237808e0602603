// Chooses the instruction set.
#include "kernels/cpu/kernels.h"

#include <ATen/Version.h>

namespace jagged::kernels::cpu {

namespace DEFAULT {
extern const Kernels kKernels;
}
#ifdef JAGGED_X86
namespace AVX2 {
extern const Kernels kKernels;
}
namespace AVX512 {
extern const Kernels kKernels;
}
#endif

const Kernels& kernels() {
  static const Kernels* const chosen = [] {
#ifdef JAGGED_X86
    const std::string capability = at::get_cpu_capability();
    if (capability == "AVX512") {
      return &AVX512::kKernels;
    }
    if (capability == "AVX2") {
      return &AVX2::kKernels;
    }
#endif
    return &DEFAULT::kKernels;
  }();
  return *chosen;
}

} // namespace jagged::kernels::cpu
