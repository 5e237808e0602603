// _C.Run, a run of a function in a scope; see ops/aten/scope/run.h.
#pragma once

#include <pybind11/pybind11.h>

namespace jagged {

void define_scope(pybind11::module_& module);

} // namespace jagged
