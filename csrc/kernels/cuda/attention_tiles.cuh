// What the attention kernels share.
//
// In each, a block owns some rows of one side, the queries or the keys, 16 to a warp. The rows of
// the other side stream through shared memory a tile at a time, and scores stay in registers.
// Positions count within the sequence, and fit an int.
#pragma once

#include "kernels/common/dropout.h"
#include "kernels/common/score.h"
#include "kernels/cuda/chunks.cuh"
#include "kernels/cuda/fragments.cuh"

#include <cmath>
#include <limits>

namespace jagged::kernels::cuda {

constexpr int kTileWarps = 4;
constexpr int kTileThreads = kTileWarps * kWarp;
constexpr int kOwnRows = kTileWarps * kFragmentRows;

template <class A>
constexpr A kInfinity = std::numeric_limits<A>::infinity();

struct ScalarMath {
  template <class A>
  __device__ static A tanh(A x) {
    return std::tanh(x);
  }
  template <class A>
  __device__ static A inverse(A x) {
    return quick_inverse(x);
  }
  template <class A>
  __device__ static A sigmoid(A x) {
    return quick_inverse(1 + quick_exp(-x));
  }
  template <class A>
  __device__ static A finite(A x) {
    return x == -kInfinity<A> ? std::numeric_limits<A>::lowest() : x;
  }
};

template <class A>
using DeviceScore = Score<A, ScalarMath>;

// Positions within a sequence.
struct Span {
  int begin, end;

  __device__ bool meets(int first, int count) const { return first < end && first + count > begin; }
};

// Where one sequence lies. It has no keys if its offsets do not fit the arrays.
struct Bounds {
  int64_t index, first_query, first_key, first_pair;
  int64_t first_key_row; // differs from first_key in a cache
  int queries, keys;
  int lowest, highest; // of key - query
  int diagonal;
};

// One sequence. Each warp keeps the bounds in shared memory, where they take no registers. Nor then
// does all that follows from them, which the compiler would otherwise hold through every loop.
struct Sequence {
  const Attention& problem;
  const Bounds& bounds;

  // For the whole block. It waits until the block is done with the previous task.
  __device__ Sequence(const Attention& all, int64_t index, Bounds (&shared)[kTileWarps])
      : problem(all), bounds(shared[warp()]) {
    const Range queries = rows_of(all.queries.offsets, all.queries.size, index);
    Range keys = rows_of(all.keys.offsets, all.keys.size, index);
    int64_t first_pair = all.tables.pair_bias ? all.pair_offsets[index] : 0;
    if (all.tables.pair_bias &&
        (first_pair < 0 || first_pair > all.tables.pair_bias.size - queries.size() * keys.size())) {
      keys = {0, 0};
      first_pair = 0;
    }
    int64_t first_key_row = all.pages ? all.pages.starts[index] : keys.begin;
    if (all.pages && (first_key_row < 0 || first_key_row > all.pages.rows - keys.size())) {
      keys = {0, 0};
      first_key_row = 0;
    }
    const Range window = all.options.window(queries.size(), keys.size());
    const auto narrow = [](int64_t value) { return static_cast<int>(value); };
    __syncthreads();
    if (lane() == 0) {
      shared[warp()] = {index,
                        queries.begin,
                        keys.begin,
                        first_pair,
                        first_key_row,
                        narrow(queries.size()),
                        narrow(keys.size()),
                        narrow(window.begin),
                        narrow(window.end - 1),
                        narrow(all.options.diagonal(queries.size(), keys.size()))};
    }
    __syncwarp();
  }

  __device__ int queries() const { return bounds.queries; }
  __device__ int keys() const { return bounds.keys; }

  // For `count` queries or keys from `first` on.
  __device__ Span keys_seen_by(int first, int count) const {
    const int end = std::min(first + count, queries());
    return {std::max(first + bounds.lowest, 0),
            end <= first ? 0 : std::min(end + bounds.highest, keys())};
  }
  __device__ Span queries_that_see(int first, int count) const {
    const int end = std::min(first + count, keys());
    return {std::max(first - bounds.highest, 0),
            end <= first ? 0 : std::min(end - bounds.lowest, queries())};
  }

  __device__ int distance(int query, int key) const { return key - query - bounds.diagonal; }
  // The index of a query in an array of (rows, heads).
  __device__ int64_t slot(int query, int head) const {
    return (bounds.first_query + query) * problem.heads + head;
  }
  template <class A>
  __device__ DeviceScore<A> score(int head) const {
    return {problem, head, {bounds.first_key, bounds.first_key + keys()}, bounds.first_pair};
  }

  // One head of an array that has a row for each query or each key, from a position on.
  template <class T>
  __device__ Matrix<T, int> query_rows(const Heads& all, int64_t size, int head, int first) const {
    return rows<T>(all, bounds.first_query + first, queries() - first, size, head);
  }
  template <class T>
  __device__ Matrix<T, int> key_rows(const Heads& all, int64_t size, int head, int first) const {
    return rows<T>(all, bounds.first_key_row + first, keys() - first, size, head);
  }

 private:
  template <class T>
  __device__ static Matrix<T, int> rows(const Heads& all, int64_t first, int count, int64_t size,
                                        int head) {
    T* data = static_cast<T*>(const_cast<void*>(all.data));
    return {data + (first * all.row_stride + head * all.head_stride), count, static_cast<int>(size),
            all.row_stride};
  }
};

// The scores of a warp's own rows against one streamed tile: the Tile of score.h.
template <class A, int kStreamed, bool kOwnsKeys>
struct ScoreTile {
  const Sequence& sequence;
  int first_own, first_streamed;
  Fragment<A, kStreamed> values;

  // Calls body(query, key, cell of `fragment`). Positions may lie past the end of the sequence.
  template <class Body>
  __device__ __forceinline__ void each_pair(Fragment<A, kStreamed>& fragment, const Body& body) {
    fragment.each([&](int half, int column, A& cell) {
      const int own = first_own + fragment.row(half);
      const int streamed = first_streamed + column;
      body(kOwnsKeys ? streamed : own, kOwnsKeys ? own : streamed, cell);
    });
  }

  template <class F>
  __device__ __forceinline__ void map(const F& f) {
    values.each([&](int, int, A& score) { score = f(score); });
  }
  template <class F>
  __device__ __forceinline__ void add_by_distance(const F& f) {
    each_pair(values, [&](int query, int key, A& s) { s += f(sequence.distance(query, key)); });
  }
  template <class F>
  __device__ __forceinline__ void add_by_key(const F& f) {
    each_pair(values, [&](int, int key, A& s) { s += key < sequence.keys() ? f(key) : 0; });
  }
  template <class F>
  __device__ __forceinline__ void add_by_pair(const F& f) {
    each_pair(values, [&](int query, int key, A& s) {
      s += query < sequence.queries() && key < sequence.keys() ? f(query, key) : 0;
    });
  }

  __device__ __forceinline__ void scale_and_cap(int head) {
    const auto scale = static_cast<A>(sequence.problem.options.scale);
    map([&](A product) { return product * scale; });
    sequence.score<A>(head).cap(*this);
  }

  // Scores outside the window, or past the end of the streamed side, become -infinity.
  __device__ __forceinline__ void bias_and_hide(int head) {
    sequence.score<A>(head).add_biases(*this);
    // These bound (column - row).
    const int low = (kOwnsKeys ? -sequence.bounds.highest : sequence.bounds.lowest) + first_own -
                    first_streamed;
    const int high = (kOwnsKeys ? -sequence.bounds.lowest : sequence.bounds.highest) + first_own -
                     first_streamed;
    const int columns = (kOwnsKeys ? sequence.queries() : sequence.keys()) - first_streamed;
    if (columns < kStreamed || low > -kFragmentRows || high < kStreamed) {
      values.each([&](int half, int column, A& score) {
        const int row = values.row(half);
        const bool seen = column >= low + row && column <= std::min(high + row, columns - 1);
        score = seen ? score : -kInfinity<A>;
      });
    }
  }

  // A bit for each of this lane's cells that dropout keeps. The lanes share out the hashing.
  __device__ __forceinline__ unsigned kept(int head) {
    static_assert(kStreamed <= 2 * kWarp);
    const Dropout dropout(sequence.problem);
    const auto hash = [&](bool of_key, int position) {
      return of_key ? dropout.key_hash(sequence.bounds.first_key + position, head)
                    : dropout.query_hash(sequence.bounds.first_query + position, head);
    };
    const unsigned rows = hash(kOwnsKeys, first_own + lane());
    const unsigned own[2] = {shuffle(rows, values.row(0)), shuffle(rows, values.row(1))};
    const unsigned near = hash(!kOwnsKeys, first_streamed + lane());
    const unsigned far = hash(!kOwnsKeys, first_streamed + kWarp + lane());
    const auto first = static_cast<int>(fresh_thread_index() % 4 * 2);
    unsigned bits = 0;
#pragma unroll
    for (int i = 0; i < kStreamed / 4; ++i) {
      const int column = first + (i / 2 * 8 + i % 2);
      const unsigned streamed = shuffle(i < 8 ? near : far, column % kWarp);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        bits |= static_cast<unsigned>(dropout.keeps(own[half], streamed))
                << (i / 2 * 4 + 2 * half + i % 2);
      }
    }
    return bits;
  }

  __device__ __forceinline__ void drop(Fragment<A, kStreamed>& fragment, unsigned kept) const {
    const A factor = kept_factor<A, ScalarMath>(sequence.problem.options);
    int bit = 0;
    fragment.each([&](int, int, A& cell) { cell *= (kept >> bit++ & 1) != 0 ? factor : 0; });
  }
};

// The shared memory for two arrays that are multiplied together, such as queries and keys.
//
// Heads of up to kWidth features are copied once, ahead of their use. Wider ones are copied a slice
// at a time where they are used, so every thread of the block must call each product.
template <class T, int kWidth, int kStreamed>
struct Operands {
  using A = Acc<T>;
  using Rows = Matrix<const T, int>;

  SharedTile<T, kFragmentRows, kWidth> own[kTileWarps];
  SharedTile<T, kStreamed, kWidth> streamed;

  __device__ __forceinline__ void request_own(const Rows& rows) {
    if (rows.columns <= kWidth && rows.rows > 0) {
      own[warp()].template load<kWarp>(rows);
    }
  }
  __device__ __forceinline__ void request(const Rows& rows) {
    if (rows.columns <= kWidth) {
      streamed.template load<kTileThreads>(rows);
    }
  }

  // products = own rows @ streamed rows^T, in the warps that are `active`.
  template <Precision kPrecision>
  __device__ __forceinline__ void dot(Fragment<A, kStreamed>& products, const Rows& own_rows,
                                      const Rows& rows, bool active) {
    Fragment<A, kStreamed> sums[1];
    const int size = rows.columns;
#pragma unroll 1
    for (int feature = 0; feature < size; feature += kWidth) {
      if (size > kWidth) {
        __syncwarp();
        own[warp()].template load<kWarp>(own_rows.from(0, feature));
        fetch(rows.from(0, feature));
      }
      if (active) {
        multiply<kPrecision, kWidth>(sums, factor<false>(own[warp()]), factor<false>(streamed));
      }
    }
    products = sums[0];
  }

  // sums += weights @ streamed rows, for kWidth features from `feature` on.
  template <Precision kPrecision>
  __device__ __forceinline__ void accumulate(Fragment<A, kWidth>& sums,
                                             const Fragment<A, kStreamed>& weights,
                                             const Rows& rows, int feature, bool active) {
    if (rows.columns > kWidth) {
      fetch(rows.from(0, feature));
    }
    if (active) {
      multiply<kPrecision>(sums, weights, factor<true>(streamed));
    }
  }

  // Writes a warp's results by way of its own tile, which makes the stores wide.
  __device__ __forceinline__ void write(const Fragment<A, kWidth>& results,
                                        const Matrix<T, int>& target) {
    wait_for_copies();
    __syncwarp();
    results.put(own[warp()]);
    __syncwarp();
    own[warp()].template store<kWarp>(target);
  }

 private:
  __device__ __forceinline__ void fetch(const Rows& slice) {
    __syncthreads();
    streamed.template load<kTileThreads>(slice);
    wait_for_copies();
    __syncthreads();
  }
};

// Makes all copies so far ready. It also frees the tiles that the block has finished reading.
__device__ __forceinline__ void receive() {
  wait_for_copies();
  __syncthreads();
}

// The constants of one compiled form of the kernels.
template <class Element, int kFeatures, Precision kHow = Precision::SplitTf32>
struct Form {
  using T = Element;
  static constexpr int kWidth = kFeatures;
  static constexpr Precision kPrecision = kHow;
};

// Calls body.operator()<Form>().
template <class Body>
void with_form(const Attention& problem, const Body& body) {
  Types::floating(problem.dtype, [&]<class T>() {
    if constexpr (kIsHalf<T>) {
      std::max(problem.head_size, problem.value_size) <= 64
          ? body.template operator()<Form<T, 64>>()
          : body.template operator()<Form<T, 128>>();
    } else if constexpr (sizeof(T) == 4) {
      problem.tf32 ? body.template operator()<Form<T, 64, Precision::Tf32>>()
                   : body.template operator()<Form<T, 64>>();
    } else {
      body.template operator()<Form<T, 32>>();
    }
  });
}

inline Chunks chunks_of(const Attention& problem, const Extent& side, int64_t rows) {
  return {{side.offsets, problem.batch, 1, problem.dtype, side.size, side.longest}, rows};
}

// A result wider than a tile takes several sweeps, each a task of its own.
inline int64_t sweeps_of(int64_t features, int width) {
  return std::max<int64_t>(ceil_div(features, width), 1);
}

} // namespace jagged::kernels::cuda
