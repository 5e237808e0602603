#include "python/plan.h"

#include "ops/jagged/packed_weights.h"
#include "plan/plan.h"
#include "python/guarded.h"
#include "python/tables.h"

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

// Python objects and tensors, as they were when they were added.
class Watch {
 public:
  // A dict, a list, a set, or a class for its attributes.
  void add_table(py::object table) {
    if (PyType_Check(table.ptr())) {
      PyObject* attributes = reinterpret_cast<PyTypeObject*>(table.ptr())->tp_dict;
      table = attributes != nullptr ? py::reinterpret_borrow<py::dict>(attributes) : py::dict();
    }
    tables_.push_back({table, size_of(table.ptr()), std::ssize(items_), dict_version(table.ptr())});
    for_each_item(table.ptr(), [&](PyObject* item) {
      items_.push_back(py::reinterpret_borrow<py::object>(item));
    });
  }

  // One entry of a dict, which may be missing. With None for a dict, the key is a cell.
  void add_entry(py::object dict, py::object key) {
    Entry& entry = entries_.emplace_back(std::move(dict), std::move(key));
    entry.value = py::reinterpret_borrow<py::object>(entry.now());
  }

  void add_class_of(const py::object& object) {
    classes_.emplace_back(object, py::type::of(object));
  }

  // Its form, and with `contents` its elements too.
  void add_tensor(const Tensor& x, bool contents) {
    tensors_.push_back({x, form_of(x), contents ? std::optional(content_stamp(x)) : std::nullopt});
  }

  bool holds() const {
    // A plan's weights have pushed all of this out of the caches. Misses cost less side by side.
    for (const Table& table : tables_) {
      __builtin_prefetch(table.object.ptr());
    }
    for (const Known& known : tensors_) {
      for (size_t at = 0; at < sizeof(c10::TensorImpl); at += 64) {
        __builtin_prefetch(reinterpret_cast<const char*>(known.tensor.unsafeGetTensorImpl()) + at);
      }
    }
    const bool is_same = std::ranges::all_of(tables_, [&](const Table& table) {
      if (table.version != 0 && table.version == dict_version(table.object.ptr())) {
        return true;
      }
      auto item = items_.begin() + table.first;
      bool is_equal = size_of(table.object.ptr()) == table.size;
      if (is_equal && table.size > 0) {
        for_each_item(table.object.ptr(), [&](PyObject* now) { is_equal &= item++->ptr() == now; });
      }
      return is_equal;
    });
    return is_same &&
           std::ranges::all_of(entries_, [](const Entry& e) { return e.now() == e.value.ptr(); }) &&
           std::ranges::all_of(
               classes_, [](const auto& c) { return py::type::handle_of(c.first).is(c.second); }) &&
           std::ranges::all_of(tensors_, [](const Known& known) {
             return form_of(known.tensor) == known.form &&
                    (!known.stamp || *known.stamp == content_stamp(known.tensor));
           });
  }

 private:
  using Form = c10::SmallVector<int64_t, 12>;

  struct Table {
    py::object object;
    Py_ssize_t size, first; // The second is its place among the items.
    uint64_t version;
  };
  struct Entry {
    Entry(py::object dict, py::object key) : dict(std::move(dict)), key(std::move(key)) {}
    PyObject* now() const {
      return dict.is_none() ? PyCell_GET(key.ptr()) : PyDict_GetItem(dict.ptr(), key.ptr());
    }
    py::object dict, key, value;
  };
  struct Known {
    Tensor tensor;
    Form form;
    std::optional<uint64_t> stamp;
  };

  // torch.utils.swap_tensors refuses a tensor that C++ holds, so it cannot go unseen.
  static Form form_of(const Tensor& x) {
    Form form{static_cast<int64_t>(x.scalar_type()), static_cast<int64_t>(x.key_set().raw_repr()),
              x.storage_offset(), x.requires_grad()};
    form.append(x.sizes().begin(), x.sizes().end());
    form.append(x.strides().begin(), x.strides().end());
    return form;
  }

  std::vector<Table> tables_;
  std::vector<py::object> items_;
  std::vector<Entry> entries_;
  std::vector<std::pair<py::object, py::object>> classes_;
  std::vector<Known> tensors_;
};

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
  py::class_<Watch>(module, "Watch")
      .def(py::init())
      .def("add_table", &Watch::add_table)
      .def("add_entry", &Watch::add_entry)
      .def("add_class_of", &Watch::add_class_of)
      .def("add_tensor", &Watch::add_tensor)
      .def("holds", &Watch::holds);
  define(module, "forget_packed", PackedWeight::forget);
}

} // namespace jagged
