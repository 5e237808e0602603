// From a DType to a C++ type.
#pragma once

#include "kernels/arguments.h"

#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>

#include <type_traits>

namespace jagged::kernels::cpu {

template <class T>
constexpr bool kIsHalf = std::is_same_v<T, c10::Half> || std::is_same_v<T, c10::BFloat16>;

// The type in which T is computed.
template <class T>
using Acc = std::conditional_t<kIsHalf<T>, float, T>;

// Calls body.operator()<T>().
template <class Body>
void with_floating_type(DType dtype, const Body& body) {
  switch (dtype) {
    case DType::Double:
      return body.template operator()<double>();
    case DType::BFloat16:
      return body.template operator()<c10::BFloat16>();
    case DType::Half:
      return body.template operator()<c10::Half>();
    default:
      return body.template operator()<float>();
  }
}

template <class Body>
void with_any_type(DType dtype, const Body& body) {
  if (dtype == DType::Int64) {
    return body.template operator()<int64_t>();
  }
  with_floating_type(dtype, body);
}

} // namespace jagged::kernels::cpu
