// The steps between two linear layers that take each row alone.
#pragma once

#include "kernels/cpu/linear.h"
#include "kernels/cpu/simd/vec.h"

namespace jagged::kernels::cpu::CPU_CAPABILITY {

// Calls body(place, count) for each vector of a row. Only the last may be partial.
template <class Body>
C10_ALWAYS_INLINE void along_row(int64_t size, const Body& body) {
  int64_t k = 0;
  for (; k + kLanes<float> <= size; k += kLanes<float>) {
    body(k, kLanes<float>);
  }
  if (k < size) {
    body(k, size - k);
  }
}

C10_ALWAYS_INLINE float sum_of_lanes(const Vec<float>& x) {
  return at::vec::vec_reduce_all<float>(std::plus{}, x);
}

void normalise_row(int64_t depth, const float* x, const RowNorm& norm, float* out);
void row_norm(int64_t rows, int64_t depth, const float* x, const RowNorm& norm);
void rotary(const Rotary& problem);

} // namespace jagged::kernels::cpu::CPU_CAPABILITY
