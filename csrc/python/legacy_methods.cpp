#include "python/legacy_methods.h"

#include "core/tensor/marks.h"

#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/pybind.h>

namespace jagged {
namespace {

namespace py = pybind11;

py::object without_marks(PyObject* object) {
  const bool is_marked = THPVariable_Check(object) &&
                         marks_of(THPVariable_Unpack(object)) != nullptr &&
                         !is_jagged(THPVariable_Unpack(object));
  return is_marked ? py::cast(unmarked_alias(THPVariable_Unpack(object)))
                   : py::reinterpret_borrow<py::object>(object);
}

struct LegacyMethod {
  PyCFunction original = nullptr;
  PyMethodDef replacement{};

  // Each bound copy of a method reads its definition.
  template <class Function>
  void replace(const py::handle& owner, const char* name, Function function) {
    auto* descriptor =
        reinterpret_cast<PyMethodDescrObject*>(py::object(owner.attr("__dict__")[name]).ptr());
    if (Py_IS_TYPE(descriptor, &PyMethodDescr_Type)) {
      replacement = *descriptor->d_method;
      original =
          std::exchange(replacement.ml_meth,
                        reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(function)));
      descriptor->d_method = &replacement;
    }
  }
};
LegacyMethod new_method, new_tensor_method, instance_check, storage_method;
void (*storage_hook)(const Tensor&) = nullptr;

template <LegacyMethod& kMethod>
PyObject* construct(PyObject* self, PyObject* args, PyObject* kwargs) {
  HANDLE_TH_ERRORS
  const auto original =
      reinterpret_cast<PyCFunctionWithKeywords>(reinterpret_cast<void (*)()>(kMethod.original));
  return original(without_marks(self).ptr(), args, kwargs);
  END_HANDLE_TH_ERRORS
}

PyObject* is_instance(PyObject* type, PyObject* object) {
  HANDLE_TH_ERRORS
  return instance_check.original(type, without_marks(object).ptr());
  END_HANDLE_TH_ERRORS
}

PyObject* storage(PyObject* self, PyObject* no_arguments) {
  HANDLE_TH_ERRORS
  if (THPVariable_Check(self) && marks_of(THPVariable_Unpack(self)) != nullptr) {
    storage_hook(THPVariable_Unpack(self));
  }
  return storage_method.original(self, no_arguments);
  END_HANDLE_TH_ERRORS
}

} // namespace

void unmark_for_legacy_methods(void (*before_storage)(const Tensor&)) {
  static std::atomic<bool> is_done = false;
  if (is_done) {
    return;
  }
  const py::gil_scoped_acquire gil;
  const py::module_ torch = py::module_::import("torch");
  const py::object tensor = torch.attr("_C").attr("TensorBase");
  const py::object legacy_type = py::type::of(torch.attr("FloatTensor"));
  if (new_method.original == nullptr) {
    new_method.replace(tensor, "new", construct<new_method>);
    new_tensor_method.replace(tensor, "new_tensor", construct<new_tensor_method>);
    instance_check.replace(legacy_type, "__instancecheck__", is_instance);
    storage_hook = before_storage;
    storage_method.replace(tensor, "untyped_storage", storage);
  }
  is_done = true;
}

} // namespace jagged
