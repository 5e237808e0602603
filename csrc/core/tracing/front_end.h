// What a language binding supplies. The library works without one.
#pragma once

#include "core/torch.h"

namespace jagged {

struct FrontEnd {
  // Gives a new jagged tensor its class.
  void (*adopt)(const at::TensorBase& tensor);
  // The tracer's symbol, if it has one, for the ragged size that these fake offsets or lengths
  // define. The second number identifies the graph being recorded. It is 0 outside any recording,
  // and -1 for a tensor that is about to enter one.
  std::optional<std::pair<SymInt, int64_t>> (*traced_size)(const Tensor& source);
  // The number in a fake tensor of no dims, as a symbol that the graph reads when it runs.
  std::optional<SymInt> (*traced_count)(const Tensor& count);
  // size * stride, kept out of the graph being traced.
  SymInt (*traced_stride)(const SymInt& size, const SymInt& stride);
  // Tells the user that a slower way was taken. It may throw.
  void (*warn_of_fallback)(const std::string& message);
  // Comes before the user gets a dense tensor with marks; see core/tensor/marks.h.
  void (*meet_marked_tensor)();
  // Runs the work without the interpreter's lock, as autograd's engine demands.
  void (*unlocked)(c10::function_ref<void()> work);
};

extern std::atomic<const FrontEnd*> front_end;

} // namespace jagged
