// Kernels that carry a state down each column of each sequence.
#include "kernels/cpu/dtypes.h"
#include "kernels/cpu/kernels.h"
#include "kernels/cpu/parallel.h"

#include <array>
#include <cmath>
#include <limits>

namespace jagged::kernels::cpu {
namespace {

constexpr int64_t kColumns = 256;

// Long running totals need double. Integers are unsigned here, so that overflow wraps.
template <class T>
using Carry = std::conditional_t<std::is_integral_v<T>, uint64_t, double>;

// Calls step(state, element, row) down each column, then finish(state, sequence, column).
// Neighbouring columns advance together, in a loop that the compiler vectorises.
template <class State, class Step, class Finish>
void walk(const Rows& rows, bool backwards, State initial, const Step& step, const Finish& finish) {
  const int64_t width = rows.width;
  parallel_columns(rows, 16, kGrain, [&](int64_t i, int64_t first, int64_t last) {
    const int64_t length = rows.length(i);
    const int64_t top = (backwards ? rows.offsets[i + 1] - 1 : rows.offsets[i]) * width;
    const int64_t stride = backwards ? -width : width;
    if (width == 1) {
      State state = initial;
      for (int64_t row = 0; row < length; ++row) {
        step(state, top + row * stride, row);
      }
      return finish(state, i, 0);
    }
    std::array<State, kColumns> states;
    for (int64_t column = first; column < last; column += kColumns) {
      const int64_t count = std::min(kColumns, last - column);
      std::fill_n(states.begin(), count, initial);
      for (int64_t row = 0; row < length; ++row) {
        for (int64_t k = 0; k < count; ++k) {
          step(states[k], top + row * stride + column + k, row);
        }
      }
      for (int64_t k = 0; k < count; ++k) {
        finish(states[k], i, column + k);
      }
    }
  });
}

constexpr auto kNoFinish = [](const auto&, int64_t, int64_t) {};

double log_add_exp(double a, double b) {
  if (std::isnan(a) || std::isnan(b)) {
    return a + b;
  }
  const double high = std::max(a, b);
  return std::isinf(high) ? high : high + std::log1p(std::exp(std::min(a, b) - high));
}

template <class A>
struct Extreme {
  A value;
  int64_t position;
};

// Calls body(initial state, beats), where beats(a, b) says that a is strictly more extreme.
template <class A, class Body>
void with_order(bool largest, const Body& body) {
  using Limits = std::numeric_limits<A>;
  const A top = Limits::has_infinity ? Limits::infinity() : Limits::max();
  const A bottom = Limits::has_infinity ? -top : Limits::lowest();
  if (largest) {
    body(Extreme<A>{bottom, 0}, [](A a, A b) { return !(a <= b) && !std::isnan(b); });
  } else {
    body(Extreme<A>{top, 0}, [](A a, A b) { return !(a >= b) && !std::isnan(b); });
  }
}

} // namespace

void scan(const Rows& rows, Scan kind, const void* x, void* y) {
  with_any_type(rows.dtype, [&]<class T>() {
    using C = Carry<T>;
    const T* in = static_cast<const T*>(x);
    T* out = static_cast<T*>(y);
    const auto run = [&](C initial, auto op) {
      const auto step = [=](C& total, int64_t at, int64_t) {
        total = op(total, static_cast<C>(static_cast<Acc<T>>(in[at])));
        out[at] = static_cast<Acc<T>>(total);
      };
      walk(rows, false, initial, step, kNoFinish);
    };
    if (kind == Scan::Sum) {
      run(0, std::plus{});
    } else if (kind == Scan::Prod) {
      run(1, std::multiplies{});
    } else if constexpr (!std::is_integral_v<T>) {
      run(-std::numeric_limits<C>::infinity(), log_add_exp);
    }
  });
}

void recurrence(const Rows& rows, bool transposed, const void* a, const void* b, void* y) {
  const int64_t shift = transposed ? rows.width : 0;
  with_floating_type(rows.dtype, [&]<class T>() {
    const auto read = [](const void* data, int64_t at) -> double {
      return static_cast<Acc<T>>(static_cast<const T*>(data)[at]);
    };
    const auto step = [=](double& total, int64_t at, int64_t row) {
      total = read(b, at) + (row == 0 ? 0 : read(a, at + shift) * total);
      static_cast<T*>(y)[at] = static_cast<Acc<T>>(total);
    };
    walk(rows, transposed, 0.0, step, kNoFinish);
  });
}

void arg_extreme(const Rows& rows, bool largest, const void* x, int64_t* positions) {
  with_any_type(rows.dtype, [&]<class T>() {
    with_order<Acc<T>>(largest, [&](auto initial, auto beats) {
      const auto step = [=](auto& best, int64_t at, int64_t row) {
        const Acc<T> value = static_cast<const T*>(x)[at];
        if (beats(value, best.value)) {
          best = {value, row};
        }
      };
      walk(rows, false, initial, step, [&](const auto& best, int64_t i, int64_t column) {
        positions[i * rows.width + column] = best.position;
      });
    });
  });
}

void running_arg_extreme(const Rows& rows, bool largest, const void* x, int64_t* positions) {
  with_any_type(rows.dtype, [&]<class T>() {
    with_order<Acc<T>>(largest, [&](auto initial, auto beats) {
      const auto step = [=](auto& best, int64_t at, int64_t row) {
        const Acc<T> value = static_cast<const T*>(x)[at];
        if (!beats(best.value, value)) {
          best = {value, row};
        }
        positions[at] = best.position;
      };
      walk(rows, false, initial, step, kNoFinish);
    });
  });
}

} // namespace jagged::kernels::cpu
