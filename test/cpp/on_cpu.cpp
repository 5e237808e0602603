#include "kernels/cpu/kernels.h"

namespace jagged::test {

const kernels::Kernels& kernels_under_test() {
  return kernels::cpu::kernels();
}

} // namespace jagged::test
