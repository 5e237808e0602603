// _C.Snapshot: the contents of the dicts, lists, sets and plain objects that a call can change.
//
// It is taken for every call of a batched function, so it is in C++ and copies only pointers.
#pragma once

#include <pybind11/pybind11.h>

namespace jagged {

void define_snapshot(pybind11::module_& module);

} // namespace jagged
