// Tensors whose batch dim is a guess.
//
// With 4 sequences, torch.ones(4, j) may be a batch, or 4 heads for each sequence. It is stored as
// the batch, which is the cheaper and the likelier reading, and the ops on it are recorded. If an
// op later fails, the record is run again with the batch dim hidden, and the op is tried on that.
//
// Each op chooses for itself, so that an unused result changes no later one. Only a write to the
// tensor, or a dense view of it, makes the choice final. An op with a dense result cannot wait, and
// takes the dim for the batch. It therefore raises for torch.ones(5, j), which would otherwise mean
// something else.
#pragma once

#include "ops/aten/engine/call.h"

#include <bitset>

namespace jagged {

// How a computation uses its arguments.
struct Usage {
  using Arguments = std::bitset<64>;
  Arguments written;
  Arguments templates;   // read for their dtype or device alone
  bool is_query = false; // the answer is the same under both readings
  bool returns_view = false;
  bool is_random = false;
  std::string_view name = "an op";
};

// It may be kept and run again later, so it must own what it captures.
using Computation = std::function<Results(torch::jit::Stack)>;

Results with_either_reading(torch::jit::Stack arguments, const Usage& usage,
                            const Computation& compute);

// For an op that cannot wait, and a dim in the batch's place that has neither its size nor 1.
[[noreturn]] void refuse_open_size(std::string_view op, const SymInt& size);

// Whether ops on this jagged tensor must go through with_either_reading.
bool is_in_doubt(const Tensor& x);

// The position of the batch in a result of these sizes, when no operand shows a batch dim.
// `is_new(d)` says that dim d is new: no operand with a hidden batch dim had it.
//
// The batch is taken to be a new dim of the batch's size: `preferred`, dim 0, or dim 1 after a
// ragged dim 0. Any other dim is far more likely to hold features, so the batch then stays hidden.
// In a scope it always does.
BatchPosition guess_position(SymIntArrayRef sizes, const SymInt& batch,
                             c10::function_ref<bool(int64_t)> is_new, int64_t preferred = 0);

} // namespace jagged
