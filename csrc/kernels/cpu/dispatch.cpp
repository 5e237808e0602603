// Chooses the instruction set.
#include "kernels/cpu/kernels.h"
#include "kernels/cpu/linear.h"
#include "kernels/cpu/search.h"

#include <ATen/Version.h>

namespace jagged::kernels::cpu {

namespace DEFAULT {
extern const Kernels kKernels;
extern const LinearKernels kLinearKernels;
extern const SearchKernels kSearchKernels;
} // namespace DEFAULT
#ifdef JAGGED_X86
namespace AVX2 {
extern const Kernels kKernels;
extern const LinearKernels kLinearKernels;
extern const SearchKernels kSearchKernels;
} // namespace AVX2
namespace AVX512 {
extern const Kernels kKernels;
extern const LinearKernels kLinearKernels;
extern const SearchKernels kSearchKernels;
} // namespace AVX512
#endif

namespace {

struct Tables {
  const Kernels* kernels;
  const LinearKernels* linear;
  const SearchKernels* search;
};

const Tables& tables() {
  static const Tables chosen = []() -> Tables {
#ifdef JAGGED_X86
    const std::string capability = at::get_cpu_capability();
    if (capability == "AVX512") {
      return {&AVX512::kKernels, &AVX512::kLinearKernels, &AVX512::kSearchKernels};
    }
    if (capability == "AVX2") {
      return {&AVX2::kKernels, &AVX2::kLinearKernels, &AVX2::kSearchKernels};
    }
#endif
    return {&DEFAULT::kKernels, &DEFAULT::kLinearKernels, &DEFAULT::kSearchKernels};
  }();
  return chosen;
}

} // namespace

const Kernels& kernels() {
  return *tables().kernels;
}

const LinearKernels& linear_kernels() {
  return *tables().linear;
}

const SearchKernels& search_kernels() {
  return *tables().search;
}

} // namespace jagged::kernels::cpu
