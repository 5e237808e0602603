// Lets a pointwise op write a large result into recycled memory; see ops/jagged/recycling.h.
#pragma once

#include "ops/aten/engine/call.h"

namespace jagged {

// call.finish(), for a call on dense values. Without gradients, it uses the op's out= form.
Results finish_recycling(Call& call);

} // namespace jagged
