// Reading Python's dicts, lists, tuples and sets without running any of their code.
#pragma once

#include <pybind11/pybind11.h>

#include <algorithm>

namespace jagged {

// A dict gives each key and then its value.
template <class Visit>
void for_each_item(PyObject* table, const Visit& visit) {
  if (PyDict_Check(table)) {
    PyObject *key = nullptr, *value = nullptr;
    for (Py_ssize_t i = 0; PyDict_Next(table, &i, &key, &value) != 0;) {
      visit(key);
      visit(value);
    }
  } else if (PySet_Check(table)) {
    const auto items = pybind11::reinterpret_steal<pybind11::object>(PySequence_List(table));
    for_each_item(items.ptr(), visit);
  } else {
    std::for_each_n(PySequence_Fast_ITEMS(table), PySequence_Fast_GET_SIZE(table), visit);
  }
}

// A number that changes whenever the dict does. It is 0 for others, and where Python keeps none.
inline uint64_t dict_version([[maybe_unused]] PyObject* table) {
#if PY_VERSION_HEX < 0x030C0000
  return PyDict_Check(table) ? reinterpret_cast<PyDictObject*>(table)->ma_version_tag : 0;
#else
  return 0;
#endif
}

inline Py_ssize_t size_of(PyObject* table) {
  return PyDict_Check(table)  ? PyDict_GET_SIZE(table)
         : PySet_Check(table) ? PySet_GET_SIZE(table)
                              : PySequence_Fast_GET_SIZE(table);
}

} // namespace jagged
