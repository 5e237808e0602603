#include "core/layout/arithmetic.h"

#include "core/layout/offsets.h"
#include "core/scope.h"

namespace jagged {

VectorFunction function_of(Arithmetic op) {
  constexpr std::array<VectorFunction, 9> kFunctions{
      [](const Tensor& a, const Tensor& b) { return a + b; },
      [](const Tensor& a, const Tensor& b) { return a - b; },
      at::mul,
      at::floor_divide,
      at::remainder,
      at::minimum,
      at::maximum,
      at::true_divide,
      at::pow};
  return kFunctions.at(static_cast<size_t>(op));
}

Tensor compared(const Tensor& a, Comparison op, const Tensor& b) {
  constexpr std::array<VectorFunction, 6> kFunctions{at::eq, at::ne, at::lt,
                                                     at::le, at::gt, at::ge};
  const Unwatched own_work;
  const auto read = [](const Tensor& vector) { return vector.is_cpu() ? vector : on_host(vector); };
  return kFunctions.at(static_cast<size_t>(op))(read(a), read(b));
}

std::optional<int64_t> common_quotient(const Tensor& a, const Tensor& b) {
  const auto above = numbers(a), below = numbers(b);
  std::optional<int64_t> quotient;
  for (size_t i = 0; i < below.size() && above.size() == below.size(); ++i) {
    if (below[i] != 0 && !quotient) {
      quotient = above[i] / below[i];
    }
    if (above[i] != below[i] * quotient.value_or(0)) {
      return std::nullopt;
    }
  }
  return quotient;
}

int64_t agreed(const Tensor& answers, std::string_view cause) {
  Scope& scope = *Scope::current();
  const Unwatched own_work;
  const Tensor host = on_host(answers);
  const auto all = numbers(host);
  if (std::ranges::adjacent_find(all, std::not_equal_to{}) == all.end() && !all.empty()) {
    return all[0];
  }
  if (std::ssize(all) != scope.batch()) {
    scope.refuse("it uses the ragged size of another batch than that of its arguments");
  }
  scope.split(std::string(cause), {all.begin(), all.end()});
}

} // namespace jagged
