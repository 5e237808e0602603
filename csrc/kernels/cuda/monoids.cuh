// Ways to merge the states of two runs of rows, the earlier one first.
#pragma once

#include "kernels/cuda/launch.cuh"

#include <cmath>
#include <limits>

namespace jagged::kernels::cuda {

template <class A>
constexpr A highest() {
  using Limits = std::numeric_limits<A>;
  return Limits::has_infinity ? Limits::infinity() : Limits::max();
}

template <class A>
constexpr A lowest() {
  return std::is_integral_v<A> ? std::numeric_limits<A>::lowest() : -highest<A>();
}

template <class A>
__device__ bool is_nan(A value) {
  if constexpr (std::is_integral_v<A>) {
    return false;
  } else {
    return std::isnan(value);
  }
}

// Integers are unsigned here, so that overflow wraps.
template <class A>
using Wrapping = std::conditional_t<std::is_integral_v<A>, uint64_t, A>;

template <class A>
struct Sum {
  using State = Wrapping<A>;
  __device__ State identity() const { return 0; }
  __device__ State merge(State a, State b) const { return a + b; }
};

template <class A>
struct Product {
  using State = Wrapping<A>;
  __device__ State identity() const { return 1; }
  __device__ State merge(State a, State b) const { return a * b; }
};

template <class A>
struct LogSumExp {
  using State = A;
  __device__ A identity() const { return lowest<A>(); }
  __device__ A merge(A a, A b) const {
    const A high = std::max(a, b);
    return is_nan(a) || is_nan(b) ? a + b
           : std::isinf(high)     ? high
                                  : high + std::log1p(std::exp(std::min(a, b) - high));
  }
};

// NaN is the extreme at both ends.
template <class A>
struct Extreme {
  using State = A;
  bool largest;

  __device__ bool beats(A a, A b) const { return !is_nan(b) && !(largest ? a <= b : a >= b); }
  __device__ A identity() const { return largest ? lowest<A>() : highest<A>(); }
  __device__ A merge(A a, A b) const { return beats(b, a) ? b : a; }
};

// Among equal extremes, the first or the latest.
template <class A, bool kLatest>
struct ArgExtreme {
  struct State {
    A value;
    int64_t position;
  };
  Extreme<A> order;

  __device__ State identity() const {
    return {order.identity(), kLatest ? -1 : highest<int64_t>()};
  }
  __device__ State merge(const State& a, const State& b) const {
    const bool wins_tie = (b.position > a.position) == kLatest;
    return order.beats(b.value, a.value) || (wins_tie && !order.beats(a.value, b.value)) ? b : a;
  }
};

} // namespace jagged::kernels::cuda
