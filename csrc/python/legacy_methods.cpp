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
    PyObject* const found = py::object(owner.attr("__dict__")[name]).ptr();
    PyMethodDef** const definition = Py_IS_TYPE(found, &PyMethodDescr_Type)
                                         ? &reinterpret_cast<PyMethodDescrObject*>(found)->d_method
                                     : PyCFunction_Check(found)
                                         ? &reinterpret_cast<PyCFunctionObject*>(found)->m_ml
                                         : nullptr;
    if (definition != nullptr) {
      replacement = **definition;
      original =
          std::exchange(replacement.ml_meth,
                        reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(function)));
      *definition = &replacement;
    }
  }
};
LegacyMethod new_method, new_tensor_method, instance_check;
LegacyMethod storage_method, pointer_method, numpy_method, dlpack, versioned_dlpack;
LegacyMethod apply_method, map_method, map2_method;
void (*memory_hook)(const Tensor&) = nullptr;

template <LegacyMethod& kMethod>
PyObject* call_original(PyObject* self, PyObject* args, PyObject* kwargs) {
  return reinterpret_cast<PyCFunctionWithKeywords>(reinterpret_cast<void (*)()>(kMethod.original))(
      self, args, kwargs);
}

bool stands_for_view(PyObject* object) {
  return THPVariable_Check(object) && origin_of(THPVariable_Unpack(object));
}

template <LegacyMethod& kMethod>
PyObject* construct(PyObject* self, PyObject* args, PyObject* kwargs) {
  HANDLE_TH_ERRORS
  return call_original<kMethod>(without_marks(self).ptr(), args, kwargs);
  END_HANDLE_TH_ERRORS
}

PyObject* is_instance(PyObject* type, PyObject* object) {
  HANDLE_TH_ERRORS
  return instance_check.original(type, without_marks(object).ptr());
  END_HANDLE_TH_ERRORS
}

template <LegacyMethod& kMethod>
PyObject* give_memory(PyObject* self, PyObject* no_arguments) {
  HANDLE_TH_ERRORS
  if (THPVariable_Check(self) && marks_of(THPVariable_Unpack(self)) != nullptr) {
    memory_hook(THPVariable_Unpack(self));
  } else if (THPVariable_Check(self) && is_jagged(THPVariable_Unpack(self))) {
    impl_of(THPVariable_Unpack(self)).count_use();
  }
  return kMethod.original(self, no_arguments);
  END_HANDLE_TH_ERRORS
}

PyObject* to_numpy(PyObject* self, PyObject* args, PyObject* kwargs) {
  HANDLE_TH_ERRORS
  auto array = py::reinterpret_steal<py::object>(call_original<numpy_method>(self, args, kwargs));
  if (array && stands_for_view(self) && THPVariable_Unpack(self).is_cpu()) {
    array = array.attr("copy")("K");
    array.attr("flags").attr("writeable") = false;
  }
  return array.release().ptr();
  END_HANDLE_TH_ERRORS
}

// apply_, map_ and map2_ call Python on the elements where they lie.
PyObject* written_through_clone(PyObject* self, c10::function_ref<PyObject*(PyObject*)> write) {
  if (!stands_for_view(self) || is_jagged(THPVariable_Unpack(self))) {
    return write(self);
  }
  const py::object clone = py::handle(self).attr("clone")();
  if (!py::reinterpret_steal<py::object>(write(clone.ptr()))) {
    return nullptr;
  }
  return py::handle(self).attr("copy_")(clone).release().ptr();
}

PyObject* apply_to_each(PyObject* self, PyObject* function) {
  HANDLE_TH_ERRORS
  return written_through_clone(self,
                               [&](PyObject* x) { return apply_method.original(x, function); });
  END_HANDLE_TH_ERRORS
}

template <LegacyMethod& kMethod>
PyObject* map_each(PyObject* self, PyObject* args, PyObject* kwargs) {
  HANDLE_TH_ERRORS
  for (const py::handle& other : py::reinterpret_borrow<py::tuple>(args)) {
    if (stands_for_view(other.ptr())) {
      memory_hook(THPVariable_Unpack(other.ptr()));
    }
  }
  return written_through_clone(
      self, [&](PyObject* x) { return call_original<kMethod>(x, args, kwargs); });
  END_HANDLE_TH_ERRORS
}

template <LegacyMethod& kMethod>
PyObject* to_dlpack(PyObject* module, PyObject* args, PyObject* kwargs) {
  HANDLE_TH_ERRORS
  if (PyTuple_Size(args) > 0 && stands_for_view(PyTuple_GetItem(args, 0))) {
    if (kwargs == nullptr || PyDict_GetItemString(kwargs, "copy") != Py_True) {
      PyErr_SetString(
          PyExc_BufferError,
          "DLPack: expected a tensor that owns its elements, but got a copy that stands "
          "for a view of a jagged tensor, such as x[:, 0]. Clone it first");
      return nullptr;
    }
    memory_hook(THPVariable_Unpack(PyTuple_GetItem(args, 0)));
  }
  return call_original<kMethod>(module, args, kwargs);
  END_HANDLE_TH_ERRORS
}

} // namespace

void unmark_for_legacy_methods(void (*before_memory)(const Tensor&)) {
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
    memory_hook = before_memory;
    storage_method.replace(tensor, "untyped_storage", give_memory<storage_method>);
    pointer_method.replace(tensor, "data_ptr", give_memory<pointer_method>);
    numpy_method.replace(tensor, "numpy", to_numpy);
    apply_method.replace(tensor, "apply_", apply_to_each);
    map_method.replace(tensor, "map_", map_each<map_method>);
    map2_method.replace(tensor, "map2_", map_each<map2_method>);
    dlpack.replace(torch.attr("_C"), "_to_dlpack", to_dlpack<dlpack>);
    versioned_dlpack.replace(torch.attr("_C"), "_to_dlpack_versioned", to_dlpack<versioned_dlpack>);
  }
  is_done = true;
}

} // namespace jagged
