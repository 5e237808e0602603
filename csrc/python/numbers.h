// Python's operators on ragged numbers. An operand is an int, a float, a ragged size, or a host
// vector of float64 with an element for each sequence.
#pragma once

#include <pybind11/pybind11.h>

namespace jagged {

void define_numbers(pybind11::module_& module);

} // namespace jagged
