// What a language binding supplies. The library works without one.
#pragma once

#include "core/torch.h"

namespace jagged {

struct FrontEnd {
  // Gives a new jagged tensor its class.
  void (*adopt)(const at::TensorBase& tensor);
  // The tracer's symbol for the ragged size that these fake offsets or lengths define, if any.
  std::optional<SymInt> (*traced_size)(const Tensor& source);
  // size * stride, kept out of the graph being traced.
  SymInt (*traced_stride)(const SymInt& size, const SymInt& stride);
};

extern std::atomic<const FrontEnd*> front_end;

} // namespace jagged
