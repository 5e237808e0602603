// Kernels that carry a state down each column of each sequence.
//
// An Op has a `monoid`, read(tile, step), which gives a state, and write(tile, step, state).
#include "kernels/cuda/reduction.cuh"

namespace jagged::kernels::cuda {
namespace {

template <class Op>
__global__ void __launch_bounds__(kThreads, 2)
    scan_kernel(Tiles tiles, Op op, Pass pass, StateOf<Op>* partials) {
  using State = StateOf<Op>;
  tiles.each([&](const Tile& tile) {
    const Chunk& chunk = tile.chunk;
    if (pass != Pass::Chunks && (chunk.count == 1 || (pass == Pass::Merge && chunk.index > 0))) {
      return;
    }
    const bool merging = pass == Pass::Merge;
    const bool writing = pass == Pass::Apply || chunk.count == 1;
    const Range steps = merging ? Range{0, chunk.count} : chunk.part;
    bool carried = pass == Pass::Apply && chunk.index > 0 && tile.has_column();
    State carry = carried ? partials[tile.partial(chunk.index - 1)] : op.monoid.identity();
    for (int64_t first = steps.begin; first < steps.end; first += tile.row_lanes, carried = true) {
      const int64_t step = first + tile.row_lane;
      const bool real = step < steps.end && tile.has_column();
      State state = !real     ? op.monoid.identity()
                    : merging ? partials[tile.partial(step)]
                              : op.read(tile, step);
      for (int gap = tile.column_lanes; gap < kWarp; gap *= 2) {
        const State earlier = shuffle(state, std::max(lane() - gap, 0));
        state = lane() >= gap ? op.monoid.merge(earlier, state) : state;
      }
      state = carried ? op.monoid.merge(carry, state) : state;
      if (real && merging) {
        partials[tile.partial(step)] = state;
      } else if (real && writing) {
        op.write(tile, step, state);
      }
      carry = shuffle(state, lane() | (kWarp - tile.column_lanes));
    }
    if (!merging && !writing && tile.leads()) {
      partials[tile.partial(chunk.index)] = carry;
    }
  });
}

template <class Op>
void run_scan(const Tiles& tiles, const Op& op) {
  const Scratch<StateOf<Op>> partials(tiles.partials());
  for (const Pass pass : {Pass::Chunks, Pass::Merge, Pass::Apply}) {
    if (pass == Pass::Chunks || tiles.split()) {
      launch(scan_kernel<Op>, tiles.blocks(), tiles, op, pass, partials.data());
    }
  }
}

template <class T, int V, class Monoid>
struct Cumulative {
  Each<Monoid, V> monoid;
  const Pack<T, V>* x;
  Pack<T, V>* y;

  __device__ auto read(const Tile& tile, int64_t step) const {
    const Pack<T, V> in = x[tile.cell(step)];
    return monoid.of([&](int i) { return in[i]; });
  }
  __device__ void write(const Tile& tile, int64_t step,
                        const typename Each<Monoid, V>::State& state) const {
    y[tile.cell(step)] = Pack<T, V>::of([&](int i) { return state.columns[i]; });
  }
};

// The map from y to gain * y + shift.
template <class A>
struct Affine {
  struct State {
    A gain, shift;
  };
  __device__ State identity() const { return {1, 0}; }
  __device__ State merge(const State& a, const State& b) const {
    return {a.gain * b.gain, a.shift * b.gain + b.shift};
  }
};

template <class T, int V>
struct Recurrence {
  using Monoid = Affine<Acc<T>>;
  Each<Monoid, V> monoid;
  bool transposed;
  const Pack<T, V>* a;
  const Pack<T, V>* b;
  Pack<T, V>* y;

  __device__ int64_t cell(const Tile& tile, int64_t step) const {
    return tile.cell(transposed ? tile.chunk.whole.size() - 1 - step : step);
  }
  // The gain of the first step has nothing to act on.
  __device__ auto read(const Tile& tile, int64_t step) const {
    const Pack<T, V> gain = a[cell(tile, transposed && step > 0 ? step - 1 : step)];
    const Pack<T, V> shift = b[cell(tile, step)];
    return monoid.of([&](int i) { return typename Monoid::State{gain[i], shift[i]}; });
  }
  __device__ void write(const Tile& tile, int64_t step,
                        const typename Each<Monoid, V>::State& state) const {
    y[cell(tile, step)] = Pack<T, V>::of([&](int i) { return state.columns[i].shift; });
  }
};

// The 8-byte positions are most of the traffic, and one column to a lane writes them densely.
template <class T>
struct RunningExtreme {
  using State = typename ArgExtreme<Acc<T>, true>::State;
  ArgExtreme<Acc<T>, true> monoid;
  const Pack<T, 1>* x;
  int64_t* positions;

  __device__ State read(const Tile& tile, int64_t step) const {
    return {x[tile.cell(step)][0], step};
  }
  __device__ void write(const Tile& tile, int64_t step, const State& state) const {
    positions[tile.cell(step)] = state.position;
  }
};

} // namespace

void scan(const Rows& rows, Scan kind, const void* x, void* y) {
  with_packs<true>(rows, {x, y}, [&]<class T, int V>() {
    const auto run = [&]<class Monoid>(Monoid) {
      run_scan(Tiles::by_column<T, V>(rows),
               Cumulative<T, V, Monoid>{{}, packs<T, V>(x), packs<T, V>(y)});
    };
    if (kind == Scan::Sum) {
      run(Sum<Acc<T>>{});
    } else if (kind == Scan::Prod) {
      run(Product<Acc<T>>{});
    } else if constexpr (!std::is_integral_v<T>) {
      run(LogSumExp<Acc<T>>{});
    }
  });
}

void recurrence(const Rows& rows, bool transposed, const void* a, const void* b, void* y) {
  with_packs(rows, {a, b, y}, [&]<class T, int V>() {
    run_scan(Tiles::by_column<T, V>(rows),
             Recurrence<T, V>{{}, transposed, packs<T, V>(a), packs<T, V>(b), packs<T, V>(y)});
  });
}

void running_arg_extreme(const Rows& rows, bool largest, const void* x, int64_t* positions) {
  Types::any(rows.dtype, [&]<class T>() {
    run_scan(Tiles::by_column<T, 1>(rows),
             RunningExtreme<T>{{{largest}}, packs<T, 1>(x), positions});
  });
}

} // namespace jagged::kernels::cuda
