// Tells whether the objects from which a plan was captured are still as they were.
#pragma once

#include <pybind11/pybind11.h>

namespace jagged {

void define_watch(pybind11::module_& module);

} // namespace jagged
