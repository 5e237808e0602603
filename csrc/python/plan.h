// _C.Plan, which builds and runs a captured graph, and _C.Watch, which tells when one is stale.
#pragma once

#include <pybind11/pybind11.h>

namespace jagged {

void define_plan(pybind11::module_& module);

} // namespace jagged
