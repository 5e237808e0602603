#pragma once

#include "core/scope.h"

#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

namespace jagged {

// Defines a function that raises torch's errors as torch does, and whose ops no scope watches.
template <class Target, class Function>
void define(Target& target, const char* name, Function function) {
  target.def(name, torch::wrap_pybind_function(std::move(function)),
             pybind11::call_guard<Unwatched>());
}

} // namespace jagged
