// The kernels of this folder, for the instruction set being compiled.
#pragma once

#include "kernels/kernels.h"

namespace jagged::kernels::cpu::CPU_CAPABILITY {

#include "kernels/entries.inc"

} // namespace jagged::kernels::cpu::CPU_CAPABILITY
