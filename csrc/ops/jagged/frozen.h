// The ops of torch_jagged.freeze: linear layers on packed weights, and the steps between them.
#pragma once

#include <vector>

namespace jagged {

struct Definition;
std::vector<Definition> frozen_primitives();

} // namespace jagged
