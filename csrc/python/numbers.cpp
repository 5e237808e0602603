#include "python/numbers.h"

#include "core/layout/ragged_size.h"
#include "python/guarded.h"

#include <torch/csrc/autograd/python_variable.h>

namespace jagged {
namespace {

namespace py = pybind11;

// None if the operand holds floats.
std::optional<SymInt> as_size(const py::handle& number) {
  return PyFloat_Check(number.ptr()) || THPVariable_Check(number.ptr())
             ? std::nullopt
             : std::optional(number.cast<SymInt>());
}

bool is_opaque_size(const std::optional<SymInt>& size) {
  return size && is_ragged(*size) && is_opaque(values_of(*size));
}

// On the host. A plain number has no dims.
Tensor as_tensor(const py::handle& number) {
  const std::optional<SymInt> size = as_size(number);
  TORCH_CHECK_NOT_IMPLEMENTED(!is_opaque_size(size),
                              "a ragged size on the meta device has no values");
  return THPVariable_Check(number.ptr()) ? number.cast<Tensor>()
         : !size                         ? at::scalar_tensor(number.cast<double>(), at::kDouble)
         : is_ragged(*size)              ? on_host(values_of(*size))
                                         : at::scalar_tensor(at::Scalar(*size), at::kLong);
}

std::pair<Tensor, Tensor> as_tensors(const py::handle& a, const py::handle& b) {
  const Tensor x = as_tensor(a), y = as_tensor(b);
  TORCH_CHECK(x.dim() == 0 || y.dim() == 0 || x.numel() == y.numel(),
              "ragged sizes must come from batches of one size, but got ", x.numel(), " and ",
              y.numel(), " sequences");
  const bool has_floats = x.is_floating_point() || y.is_floating_point();
  return {has_floats ? x.to(at::kDouble) : x, has_floats ? y.to(at::kDouble) : y};
}

// Raises where Python would. In a scope, the batch splits if that is so for some sequences only.
void refuse_where(const Tensor& fails, PyObject* type, const char* message) {
  if (fails.any().item<bool>()) {
    if (Scope::current() != nullptr) {
      agreed(fails.flatten(), message);
    }
    PyErr_SetString(type, message);
    throw py::error_already_set();
  }
}

py::object arithmetic(const py::object& a, int64_t code, const py::object& b) {
  const auto op = static_cast<Arithmetic>(code);
  const std::optional<SymInt> first = as_size(a), second = as_size(b);
  const bool divides =
      op == Arithmetic::Divide || op == Arithmetic::Remainder || op == Arithmetic::TrueDivide;
  const bool is_known = !is_opaque_size(first) && !is_opaque_size(second);
  if (divides && is_known && !(second && !is_ragged(*second) && *second != 0)) {
    const auto [x, y] = as_tensors(a, b);
    if (op != Arithmetic::Divide || x.is_floating_point() || x.dim() == 0 || y.dim() == 0 ||
        !common_quotient(x, y)) {
      refuse_where(y == 0, PyExc_ZeroDivisionError, "a ragged number is divided by zero");
    }
  }
  if (first && second && op <= Arithmetic::Max) {
    return py::cast(combine_sizes(*first, op, *second).size);
  }
  const auto [x, y] = as_tensors(a, b);
  if (op == Arithmetic::Power) {
    refuse_where((x == 0).logical_and(y < 0), PyExc_ZeroDivisionError,
                 "a ragged number of zero is raised to a negative power");
    if (first && second && (y >= 0).all().item<bool>()) {
      return py::cast(size_with_values(function_of(op)(x, y)));
    }
  }
  return py::cast(function_of(op)(x.to(at::kDouble), y.to(at::kDouble)));
}

// Whether one size repeats each of the other's lengths, as after view(batch * heads, j, -1).
bool is_folded(const Tensor& a, const Tensor& b) {
  const Tensor &few = a.numel() < b.numel() ? a : b, &many = a.numel() < b.numel() ? b : a;
  return few.numel() > 0 && many.numel() % few.numel() == 0 &&
         many.equal(few.repeat_interleave(many.numel() / few.numel()));
}

// The answer if all sequences agree. If they do not, a scope splits, and otherwise this gives the
// list of their answers.
py::object compare(const py::object& a, int64_t code, const py::object& b) {
  const auto op = static_cast<Comparison>(code);
  const std::optional<SymInt> first = as_size(a), second = as_size(b);
  if (first && second && op <= Comparison::Unequal) {
    const bool is_equal = same_sizes(*first, *second);
    if (is_equal || is_opaque_size(first) || is_opaque_size(second)) {
      return py::bool_(is_equal == (op == Comparison::Equal));
    }
    if (const Tensor x = as_tensor(a), y = as_tensor(b);
        x.dim() == y.dim() && x.numel() != y.numel()) {
      return py::bool_(is_folded(x, y) == (op == Comparison::Equal));
    }
  }
  auto [x, y] = as_tensors(a, b);
  const auto or_zero = [](const Tensor& each) { return each.numel() == 0 ? each.sum() : each; };
  const Tensor answers = innermost(compared(or_zero(x), op, or_zero(y)).flatten());
  const std::span all(answers.const_data_ptr<bool>(), answers.numel());
  if (std::ranges::count(all, all[0]) == std::ssize(all)) {
    return py::bool_(all[0]);
  }
  return Scope::current() != nullptr ? py::bool_(agreed(answers, kComparesSizes) != 0)
                                     : py::cast(std::vector<bool>(all.begin(), all.end()));
}

SymInt as_ragged_size(const Tensor& whole_numbers) {
  refuse_where(whole_numbers.isfinite().logical_not(), PyExc_ValueError,
               "a ragged number that is not finite cannot become an integer");
  return size_with_values(cast(whole_numbers, at::kLong));
}

std::vector<int64_t> lengths_of_size(const py::object& size) {
  const Tensor host = as_tensor(size);
  return {numbers(host).begin(), numbers(host).end()};
}

} // namespace

void define_numbers(py::module_& module) {
  define(module, "arithmetic", arithmetic);
  define(module, "compare", compare);
  define(module, "size_with_values", as_ragged_size);
  define(module, "values_of_size", lengths_of_size);
}

} // namespace jagged
