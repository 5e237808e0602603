#include "python/plan.h"

#include "core/layout/offsets.h"
#include "ops/jagged/packed_weights.h"
#include "plan/plan.h"
#include "python/guarded.h"
#include "python/watch.h"

#include <torch/csrc/Device.h>
#include <torch/csrc/Dtype.h>
#include <torch/csrc/Layout.h>
#include <torch/csrc/MemoryFormat.h>
#include <torch/csrc/autograd/python_variable.h>

namespace jagged {
namespace {

namespace py = pybind11;
using plan::Operand;
using plan::Plan;

struct Slot {
  int64_t number;
};

IValue constant_of(const py::handle& value, c10::TypeKind kind) {
  PyObject* object = value.ptr();
  if (value.is_none()) {
    return {};
  }
  if (THPVariable_Check(object)) {
    return value.cast<Tensor>();
  }
  if (kind == c10::TypeKind::FloatType || PyFloat_Check(object)) {
    return value.cast<double>();
  }
  if (kind == c10::TypeKind::BoolType || PyBool_Check(object)) {
    return value.cast<bool>();
  }
  if (THPDtype_Check(object)) {
    return reinterpret_cast<THPDtype*>(object)->scalar_type;
  }
  if (THPLayout_Check(object)) {
    return reinterpret_cast<THPLayout*>(object)->layout;
  }
  if (THPMemoryFormat_Check(object)) {
    return reinterpret_cast<THPMemoryFormat*>(object)->memory_format;
  }
  if (THPDevice_Check(object)) {
    return value.cast<at::Device>();
  }
  return PyUnicode_Check(object) ? IValue(value.cast<std::string>())
                                 : IValue(value.cast<int64_t>());
}

Operand::Form form_of_list(c10::TypeKind item) {
  using Form = Operand::Form;
  return item == c10::TypeKind::TensorType     ? Form::Tensors
         : item == c10::TypeKind::OptionalType ? Form::OptionalTensors
         : item == c10::TypeKind::FloatType    ? Form::Floats
         : item == c10::TypeKind::BoolType     ? Form::Bools
                                               : Form::Ints;
}

Operand operand_of(const py::handle& value, c10::TypePtr type) {
  if (const auto optional = type->cast<c10::OptionalType>()) {
    type = optional->getElementType();
  }
  if (const auto list = type->cast<c10::ListType>(); list && !value.is_none()) {
    Operand operand{form_of_list(list->getElementType()->kind())};
    for (const py::handle& item : value) {
      operand.items.push_back(operand_of(item, list->getElementType()));
    }
    return operand;
  }
  const auto form =
      type->kind() == c10::TypeKind::TensorType ? Operand::Form::AsTensor : Operand::Form::Plain;
  return py::isinstance<Slot>(value) ? Operand{form, value.cast<Slot>().number}
                                     : Operand{form, {}, constant_of(value, type->kind())};
}

// `arguments` has one for each of the schema's, by position.
std::vector<Slot> add_call(Plan& plan, const std::string& name, const std::string& overload,
                           const py::list& arguments, int64_t results) {
  const c10::OperatorHandle op =
      c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), overload.c_str());
  std::vector<Operand> operands;
  for (const c10::Argument& declared : op.schema().arguments()) {
    operands.push_back(operand_of(arguments[operands.size()], declared.type()));
  }
  std::vector<Slot> slots(results, {plan.call(op, std::move(operands), results)});
  for (int64_t i = 0; i < results; ++i) {
    slots[i].number += i;
  }
  return slots;
}

Slot add_arithmetic(Plan& plan, plan::Arithmetic arithmetic, const py::object& a,
                    const py::object& b) {
  return {plan.compute(arithmetic, operand_of(a, c10::IntType::get()),
                       operand_of(b, c10::IntType::get()))};
}

void finish(Plan& plan, const std::vector<Slot>& outputs) {
  std::vector<int64_t> numbers(outputs.size());
  std::ranges::transform(outputs, numbers.begin(), &Slot::number);
  plan.finish(std::move(numbers));
}

py::object run(const Plan& plan, const std::vector<Tensor>& inputs) {
  std::optional<std::vector<IValue>> results;
  {
    const py::gil_scoped_release released;
    results = plan.run(inputs);
  }
  if (!results) {
    return py::none();
  }
  py::list list;
  for (const IValue& result : *results) {
    list.append(result.isTensor() ? py::cast(result.toTensor()) : py::cast(result.toInt()));
  }
  return list;
}

// A short query's plan has pushed ATen's code out of the caches, which makes a plain loop faster.
bool holds_only_ones(const Tensor& mask) {
  const Tensor flat = mask.reshape(-1);
  return is_host_vector(flat) ? std::ranges::count(numbers(flat), 1) == flat.numel()
                              : flat.eq(1).all().item<bool>();
}

} // namespace

void define_plan(py::module_& module) {
  using plan::Arithmetic;
  py::enum_<Arithmetic>(module, "Arithmetic")
      .value("ADD", Arithmetic::Add)
      .value("MULTIPLY", Arithmetic::Multiply)
      .value("FLOOR_DIVIDE", Arithmetic::FloorDivide)
      .value("REMAINDER", Arithmetic::Remainder)
      .value("LEAST", Arithmetic::Least)
      .value("MOST", Arithmetic::Most)
      .value("EQUAL", Arithmetic::Equal)
      .value("LESS", Arithmetic::Less)
      .value("SIZE", Arithmetic::Size)
      .value("STRIDE", Arithmetic::Stride)
      .value("OFFSET", Arithmetic::Offset)
      .value("REQUIRE", Arithmetic::Require);
  py::class_<Slot>(module, "Slot").def(py::init<int64_t>());
  py::class_<Plan>(module, "Plan")
      .def(py::init<int64_t>())
      .def("call", torch::wrap_pybind_function(add_call))
      .def("compute", torch::wrap_pybind_function(add_arithmetic))
      .def("finish", torch::wrap_pybind_function(finish))
      .def("run", torch::wrap_pybind_function(run));
  define_watch(module);
  define(module, "holds_only_ones", holds_only_ones);
  define(module, "forget_packed", PackedWeight::forget);
}

} // namespace jagged
