// The parts of LibTorch that the core and the ops use. This is the precompiled header.
#pragma once

#include "core/versions.h"

#include <ATen/ATen.h>
#include <ATen/OpMathType.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/functions/utils.h>
#include <torch/csrc/autograd/saved_variable.h>
#include <torch/library.h>

#include <span>

namespace jagged {

using at::Tensor;
using c10::IValue;
using c10::SymInt;
using c10::SymIntArrayRef;

using SymShape = c10::SymDimVector;
using Dims = c10::DimVector;
using OptionalTensor = std::optional<Tensor>;

} // namespace jagged
