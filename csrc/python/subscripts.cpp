#include "python/subscripts.h"

#include <ATen/PythonTorchFunctionTLS.h>
#include <torch/csrc/autograd/python_variable.h>
#include "core/tensor/wrap.h"

namespace jagged {
namespace {

namespace py = pybind11;

// Never released: indexing may go on while Python ends.
PyTypeObject* ragged_bound_class = nullptr;
PyObject* ragged_slicer = nullptr;
binaryfunc torchs_own = nullptr;

bool is_ragged_bound(PyObject* bound) {
  return bound != Py_None && !PyLong_CheckExact(bound) &&
         (PyObject_TypeCheck(bound, ragged_bound_class) ||
          (THPVariable_Check(bound) && is_jagged(THPVariable_Unpack(bound))));
}

// torch would ask a tensor with no dims for its one number.
bool is_ragged_part(PyObject* index) {
  const auto* slice = reinterpret_cast<PySliceObject*>(index);
  return PySlice_Check(index)
             ? is_ragged_bound(slice->start) || is_ragged_bound(slice->stop)
             : Scope::watching() != nullptr && THPVariable_Check(index) &&
                   is_jagged(THPVariable_Unpack(index)) && THPVariable_Unpack(index).dim() == 0;
}

// The dim in which an index such as [:, 0] has its one integer, or -1 for any other index.
Py_ssize_t selected_dim(PyObject* index) {
  Py_ssize_t dim = -1;
  for (Py_ssize_t i = 0; PyTuple_CheckExact(index) && i < PyTuple_GET_SIZE(index); ++i) {
    PyObject* part = PyTuple_GET_ITEM(index, i);
    const auto* slice = reinterpret_cast<PySliceObject*>(part);
    if (PyLong_CheckExact(part) && dim == -1) {
      dim = i;
    } else if (!PySlice_Check(part) || slice->start != Py_None || slice->stop != Py_None ||
               slice->step != Py_None) {
      return -1;
    }
  }
  return dim;
}

PyObject* subscript(PyObject* self, PyObject* index) {
  // torch would make a view for each colon. A copy of x itself can tell more easily that it is up
  // to date; see ops/aten/engine/origin.h.
  if (const Tensor& x = THPVariable_Unpack(self); is_jagged(x) && Scope::current() == nullptr) {
    if (const Py_ssize_t dim = selected_dim(index);
        dim > 0 && PyTuple_GET_SIZE(index) <= x.dim() && !at::impl::torch_function_mode_enabled()) {
      return PyObject_CallMethod(self, "select", "nO", dim, PyTuple_GET_ITEM(index, dim));
    }
  }
  bool is_ragged = is_ragged_part(index);
  for (Py_ssize_t i = 0; PyTuple_CheckExact(index) && i < PyTuple_GET_SIZE(index); ++i) {
    is_ragged = is_ragged || is_ragged_part(PyTuple_GET_ITEM(index, i));
  }
  if (is_ragged) {
    PyObject* result = PyObject_CallFunctionObjArgs(ragged_slicer, self, index, nullptr);
    if (result != Py_NotImplemented) {
      return result;
    }
    Py_DECREF(result);
  }
  return torchs_own(self, index);
}

// Each subclass has its own copy of the function.
void replace_in_subclasses(const py::handle& cls, binaryfunc from, binaryfunc to) {
  PyMappingMethods* methods = reinterpret_cast<PyTypeObject*>(cls.ptr())->tp_as_mapping;
  if (methods != nullptr && methods->mp_subscript == from) {
    methods->mp_subscript = to;
  }
  const py::handle type_class(reinterpret_cast<PyObject*>(&PyType_Type));
  for (const py::handle& subclass : type_class.attr("__subclasses__")(cls)) {
    replace_in_subclasses(subclass, from, to);
  }
}

} // namespace

void catch_ragged_slices(const py::type& tensor_base, const py::type& size_class,
                         const py::object& handler) {
  const py::object method = tensor_base.attr("__dict__")["__getitem__"];
  TORCH_CHECK(Py_IS_TYPE(method.ptr(), &PyWrapperDescr_Type), "expected a built-in __getitem__");
  // Subclasses that are made later get the function from here.
  void*& wrapped = reinterpret_cast<PyWrapperDescrObject*>(method.ptr())->d_wrapped;
  const auto now = reinterpret_cast<binaryfunc>(wrapped);
  torchs_own = now == subscript ? torchs_own : now;
  if (!handler.is_none()) {
    ragged_bound_class = reinterpret_cast<PyTypeObject*>(size_class.ptr());
    ragged_slicer = handler.inc_ref().ptr();
  }
  const binaryfunc wanted = handler.is_none() ? torchs_own : subscript;
  wrapped = reinterpret_cast<void*>(wanted);
  replace_in_subclasses(tensor_base, now, wanted);
}

} // namespace jagged
