// Softmax and log-softmax down each column of each sequence.
#include "kernels/cuda/reduction.cuh"

namespace jagged::kernels::cuda {
namespace {

// The largest element so far, and the sum of exp(element - that).
template <class A>
struct Weights {
  struct State {
    A peak, total;
  };

  // As in the dense op, infinity and NaN spoil the whole column, and minus infinity weighs nothing.
  __device__ static State of(A value) { return {value, value == lowest<A>() ? 0 : 1 + 0 * value}; }
  __device__ State identity() const { return {lowest<A>(), 0}; }
  __device__ State merge(const State& a, const State& b) const {
    const State high = b.peak > a.peak ? b : a;
    const State low = b.peak > a.peak ? a : b;
    const A decay = low.peak == high.peak ? 1 : std::exp(low.peak - high.peak);
    return {high.peak, high.total + low.total * decay};
  }
};

template <class T, int V>
struct Forward {
  static constexpr bool kWritesRows = true;
  using A = Acc<T>;
  Each<Weights<A>, V> monoid;
  bool log;
  const Pack<T, V>* x;
  Pack<T, V>* y;

  __device__ auto read(int64_t cell, int64_t) const {
    const Pack<T, V> in = x[cell];
    return monoid.of([&](int i) { return Weights<A>::of(in[i]); });
  }
  __device__ void finish(const typename Each<Weights<A>, V>::State& all, const Tile& tile) const {
    const auto scale = Each<Sum<A>, V>::of(
        [&](int i) { return log ? std::log(all.columns[i].total) : 1 / all.columns[i].total; });
    tile.each_cell([&](int64_t cell) {
      const Pack<T, V> in = x[cell];
      y[cell] = Pack<T, V>::of([&](int i) {
        const A shifted = in[i] - all.columns[i].peak;
        return log ? shifted - scale.columns[i] : std::exp(shifted) * scale.columns[i];
      });
    });
  }
};

template <class T, int V>
struct Backward {
  static constexpr bool kWritesRows = true;
  Each<Sum<Acc<T>>, V> monoid;
  bool log;
  const Pack<T, V>* dy;
  const Pack<T, V>* y;
  Pack<T, V>* dx;

  __device__ auto read(int64_t cell, int64_t) const {
    const Pack<T, V> grad = dy[cell];
    const Pack<T, V> out = y[cell];
    return monoid.of([&](int i) { return log ? grad[i] : grad[i] * out[i]; });
  }
  __device__ void finish(const typename Each<Sum<Acc<T>>, V>::State& total,
                         const Tile& tile) const {
    tile.each_cell([&](int64_t cell) {
      const Pack<T, V> grad = dy[cell];
      const Pack<T, V> out = y[cell];
      dx[cell] = Pack<T, V>::of([&](int i) {
        return log ? grad[i] - std::exp(out[i]) * total.columns[i]
                   : out[i] * (grad[i] - total.columns[i]);
      });
    });
  }
};

} // namespace

void softmax(const Rows& rows, bool log, const void* x, void* y) {
  with_packs(rows, {x, y}, [&]<class T, int V>() {
    run_reduction(Tiles::by_column<T, V>(rows),
                  Forward<T, V>{{}, log, packs<T, V>(x), packs<T, V>(y)});
  });
}

void softmax_backward(const Rows& rows, bool log, const void* dy, const void* y, void* dx) {
  with_packs(rows, {dy, y, dx}, [&]<class T, int V>() {
    run_reduction(Tiles::by_column<T, V>(rows),
                  Backward<T, V>{{}, log, packs<T, V>(dy), packs<T, V>(y), packs<T, V>(dx)});
  });
}

} // namespace jagged::kernels::cuda
