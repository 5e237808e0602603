#include "kernels/cpu/simd/entries.h"

#include "kernels/cpu/simd/search.h"

namespace jagged::kernels::cpu::CPU_CAPABILITY {

// constinit: code that ran at load time could use instructions that this CPU lacks.
extern constinit const Kernels kKernels = entries();
extern constinit const SearchKernels kSearchKernels{
    [](const Nearest& problem) {
      problem.width <= kMostTreeDims ? nearest_in_trees(problem) : nearest_in_tiles(problem);
    },
    farthest, maxsim, take_roots, divide_by_distances};

} // namespace jagged::kernels::cpu::CPU_CAPABILITY
