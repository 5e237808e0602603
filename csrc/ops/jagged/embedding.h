// The gradient of an embedding's table, as an op that a compiler leaves whole.
#pragma once

#include "ops/jagged/define.h"

namespace jagged {

std::vector<Definition> embedding_primitives();

} // namespace jagged
