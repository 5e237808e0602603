#include "python/varargs.h"

#include <c10/util/Exception.h>

namespace jagged {
namespace {

namespace py = pybind11;

struct Slot {
  PyMethodDef** place = nullptr; // in an object that torch never frees
  PyMethodDef* original = nullptr;
  PyMethodDef replacement{};
};

constexpr size_t kSlots = 8;
std::array<Slot, kSlots> slots;
PyTypeObject* ragged_size_class = nullptr;

// CPython keeps every kind of C function under one pointer type.
template <class To, class From>
To function_cast(From function) {
  return reinterpret_cast<To>(reinterpret_cast<void (*)()>(function));
}

template <size_t kSlot>
PyObject* gathering(PyObject* self, PyObject* args, PyObject* kwargs) {
  const auto original = function_cast<PyCFunctionWithKeywords>(slots[kSlot].original->ml_meth);
  if (PyTuple_GET_SIZE(args) < 2 || Py_TYPE(PyTuple_GET_ITEM(args, 0)) != ragged_size_class) {
    return original(self, args, kwargs);
  }
  const auto one = py::reinterpret_steal<py::object>(PyTuple_Pack(1, args));
  return one ? original(self, one.ptr(), kwargs) : nullptr;
}

PyMethodDef** definition_of(const py::handle& function) {
  if (PyCFunction_Check(function.ptr())) {
    return &reinterpret_cast<PyCFunctionObject*>(function.ptr())->m_ml;
  }
  TORCH_CHECK(Py_IS_TYPE(function.ptr(), &PyMethodDescr_Type),
              "expected a built-in function or method");
  return &reinterpret_cast<PyMethodDescrObject*>(function.ptr())->d_method;
}

} // namespace

void gather_sizes(const py::list& functions, const py::type& size_class) {
  constexpr auto kShims = []<size_t... I>(std::index_sequence<I...>) {
    return std::array{gathering<I>...};
  }(std::make_index_sequence<kSlots>{});
  for (const Slot& slot : slots) {
    if (slot.place != nullptr) {
      *slot.place = slot.original;
    }
  }
  ragged_size_class = reinterpret_cast<PyTypeObject*>(size_class.ptr());
  for (size_t i = 0; i < functions.size(); ++i) {
    PyMethodDef** place = definition_of(functions[i]);
    TORCH_CHECK(
        ((*place)->ml_flags & METH_VARARGS) != 0 && ((*place)->ml_flags & METH_KEYWORDS) != 0,
        "expected a function that takes a tuple and keywords");
    Slot& slot = slots.at(i) = {place, *place, **place};
    slot.replacement.ml_meth = function_cast<PyCFunction>(kShims.at(i));
    *place = &slot.replacement;
  }
}

} // namespace jagged
