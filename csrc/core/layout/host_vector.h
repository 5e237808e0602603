#pragma once

#include "core/layout/offsets.h"

namespace jagged {

// at::tensor would fail under torch.func, which wraps the memory that it fills.
inline Tensor host_vector(at::IntArrayRef numbers) {
  if (!is_in_transform()) {
    return at::tensor(numbers); // which a dispatch mode gets to see
  }
  Tensor vector = new_host_vector(std::ssize(numbers));
  std::ranges::copy(numbers, vector.data_ptr<int64_t>());
  return vector;
}

} // namespace jagged
