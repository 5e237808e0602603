// The checks that the searches share, and the step to their kernels' arguments.
#pragma once

#include "kernels/cpu/search.h"
#include "ops/jagged/sequences.h"

namespace jagged {

// Without a kernel, a tile has about this many elements.
constexpr int64_t kTileOfPairs = int64_t{1} << 22;

class PointSets : public Sequences {
 public:
  PointSets(const Backend& backend, const char* op, const Tensor& rows, const Tensor& offsets);

  void require_like(const char* name, const PointSets& other) const;
  bool has_kernel() const { return backend().kernels != nullptr && given_.is_cpu(); }

  // Contiguous, in float32 or float64, and with a column of zeros if they had none.
  const Tensor& rows() const;
  int64_t width() const { return rows().size(1); }
  kernels::cpu::Sets for_kernel() const;

 private:
  const char* op_;
  Tensor given_;
  mutable Tensor rows_;
};

} // namespace jagged
