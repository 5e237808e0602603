// Python's arithmetic and comparisons, on vectors that hold a number for each sequence.
#pragma once

#include "core/torch.h"

namespace jagged {

// Those up to Max give integers for integers. Divide rounds down.
enum class Arithmetic : uint8_t {
  Add,
  Subtract,
  Multiply,
  Divide,
  Remainder,
  Min,
  Max,
  TrueDivide,
  Power
};
enum class Comparison : uint8_t { Equal, Unequal, Less, AtMost, Greater, AtLeast };

using VectorFunction = Tensor (*)(const Tensor&, const Tensor&);
VectorFunction function_of(Arithmetic op);
// The answers, on the host.
Tensor compared(const Tensor& a, Comparison op, const Tensor& b);

// n, if a is n * b for every sequence. Both are host vectors.
std::optional<int64_t> common_quotient(const Tensor& a, const Tensor& b);

// The one integer or truth value that all the sequences of this thread's scope have. If they
// disagree, the scope splits, for this cause.
int64_t agreed(const Tensor& answers, std::string_view cause);
constexpr std::string_view kComparesSizes = "it compares a ragged size";

} // namespace jagged
