#pragma once

#include "core/torch.h"

namespace jagged {

// A primitive's rule for torch.vmap. If the primitive treats each column of its operands alone, the
// mapped dim becomes more columns. Otherwise it runs once for each item.
torch::CppFunction vmap_kernel(bool is_by_columns);

} // namespace jagged
