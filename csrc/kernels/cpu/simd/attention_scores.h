// What the attention kernels share: tiles of masked scores.
//
// A tile has a row for each key and a lane for each query. Softmax then runs down the columns, with
// no horizontal step, and keys and values are read as they lie.
#pragma once

#include "kernels/common/dropout.h"
#include "kernels/common/score.h"
#include "kernels/cpu/simd/tiles.h"

namespace jagged::kernels::cpu::CPU_CAPABILITY {

constexpr int64_t kQueryBlock = 48;
constexpr int64_t kKeyBlock = 96;

// Calls body(part) on the parts of `range` that lie between multiples of `step`.
template <class Body>
C10_ALWAYS_INLINE void for_each_block(Range range, int64_t step, const Body& body) {
  for (int64_t begin = range.begin; begin < range.end;) {
    const int64_t end = std::min(range.end, (begin / step + 1) * step);
    body(Range{begin, end});
    begin = end;
  }
}

struct VectorMath {
  template <class A>
  static A inverse(A x) {
    return 1 / x;
  }
  template <class V>
  static C10_ALWAYS_INLINE V finite(V x) {
    return at::vec::clamp_min(x, V(std::numeric_limits<typename V::value_type>::lowest()));
  }
  template <class V>
  static C10_ALWAYS_INLINE V sigmoid(V x) {
    const V small = exp_negative(x | V(-0.0));
    return V::blendv(small, V(1), x > V(0)) / (V(1) + small);
  }
  // In float32 it is within 1e-6, and several times as fast as the library's.
  template <class V>
  static C10_ALWAYS_INLINE V tanh(V x) {
    if constexpr (sizeof(typename V::value_type) == 8) {
      return x.tanh();
    } else {
      using at::vec::fmadd;
      // A minimax fit of tanh(x) / x on [0, 9], as a ratio of polynomials in the square.
      x = at::vec::clamp(x, V(-9), V(9));
      const V square = x * x;
      V above = fmadd(V(1.34198259e-08F), square, V(2.06612653e-05F));
      V below = fmadd(V(7.80473098e-07F), square, V(0.000329103864F));
      above = fmadd(fmadd(above, square, V(0.00349899624F)), square, V(0.133839804F));
      below = fmadd(fmadd(below, square, V(0.025890207F)), square, V(0.467173019F));
      return x * fmadd(above, square, V(1)) / fmadd(below, square, V(1));
    }
  }
};

template <class A>
using VectorScore = Score<A, VectorMath>;

// The scores of some queries and keys: the Tile of score.h.
template <class A>
struct ScoreTile {
  Tile<A> values;
  Range query, key;
  int64_t diagonal;

  // Distances fall along a row, and each row is the previous one shifted by a lane. So one strip of
  // distances, from the largest down, serves the whole tile.
  using Strip = std::array<A, kKeyBlock + kQueryBlock>;
  int64_t strip_size() const { return key.size() - 1 + query.size(); }
  int64_t strip_distance(int64_t i) const { return key.end - 1 - query.begin - diagonal - i; }

  // Calls body(a vector of the tile, the vector of the strip that has its distances).
  template <class Body>
  C10_ALWAYS_INLINE void along(Strip& strip, const Body& body) const {
    for (int64_t q = 0; q < query.size(); q += kLanes<A>) {
      for (int64_t k = 0; k < key.size(); ++k) {
        body(values.row(k) + q, &strip[key.size() - 1 - k + q]);
      }
    }
  }

  template <class F>
  void map(const F& f) const {
    const int64_t count = key.size() * values.row_stride;
    for (A *cell = values.data, *end = cell + count; cell < end; cell += kLanes<A>) {
      store(cell, f(fetch(cell)));
    }
  }
  template <class F>
  void add_by_distance(const F& f) const {
    Strip strip{};
    for (int64_t i = 0; i < strip_size(); ++i) {
      strip[i] = f(strip_distance(i));
    }
    along(strip, [](A* cell, const A* bias) { store(cell, fetch(cell) + fetch(bias)); });
  }
  template <class F>
  void add_by_key(const F& f) const {
    for (int64_t k = 0; k < key.size(); ++k) {
      const Vec<A> bias(f(key.begin + k));
      for (int64_t q = 0; q < query.size(); q += kLanes<A>) {
        store(values.row(k) + q, fetch(values.row(k) + q) + bias);
      }
    }
  }
  template <class F>
  void add_by_pair(const F& f) const {
    if (!query.empty() && !key.empty()) {
      const A* first = &f(query.begin, key.begin);
      const int64_t stride = query.size() > 1 ? &f(query.begin + 1, key.begin) - first : 0;
      transpose<true>(query.size(), key.size(), Tile<const A>{first, stride}, values);
    }
  }
};

// One sequence of an attention problem.
template <class T>
class Sequence {
  using A = Acc<T>;

 public:
  const int64_t index, first_query, queries, first_key, keys;

  Sequence(const Attention& problem, int64_t which)
      : index(which),
        first_query(problem.queries.offsets[index]),
        queries(problem.queries.offsets[index + 1] - first_query),
        first_key(problem.keys.offsets[index]),
        keys(problem.keys.offsets[index + 1] - first_key),
        problem_(problem),
        lowest_(problem.options.window(queries, keys).begin),
        highest_(problem.options.window(queries, keys).end - 1) {}

  int64_t first_pair() const {
    return problem_.tables.pair_bias ? problem_.pair_offsets[index] : 0;
  }
  // The values of (key - query) at which a key is seen, if queries count from `first`.
  Range window(int64_t first = 0) const { return {lowest_ + first, highest_ + first + 1}; }
  int64_t diagonal() const { return problem_.options.diagonal(queries, keys); }
  VectorScore<A> score_of(int64_t head) const {
    return {problem_, head, {first_key, first_key + keys}, first_pair()};
  }

  // A sink is a score that every query has met already. Under silu it is 0, which makes the
  // denominator 1.
  A sink(int64_t head) const {
    const HeadTable& sinks = problem_.tables.sinks;
    return problem_.options.silu ? 0 : sinks ? *sinks.row<A>(head) : -kInfinity<T>;
  }

  Tile<const T> query_rows(const Heads& all, int64_t head) const {
    return rows_of(all, first_query, head);
  }
  // The keys or values from a position on, as far as they lie together.
  Tile<const T> key_rows(const Heads& all, int64_t head, int64_t position = 0) const {
    const Pages& pages = problem_.pages;
    if (!pages || keys == 0) {
      return rows_of(all, pages ? 0 : first_key + position, head);
    }
    const int64_t page = pages.count == 1 ? 0 : position / pages.size;
    return rows_of(all, pages.starts[index * pages.count + page] + position - page * pages.size,
                   head);
  }
  bool lie_together(Range key) const {
    const Pages& pages = problem_.pages;
    return pages.count == 1 || key.empty() || key.begin / pages.size == (key.end - 1) / pages.size;
  }
  // readable(), for keys or values that may lie on several pages.
  Tile<const A> read_keys(const Heads& all, int64_t size, int64_t head, Range key,
                          Scratch<A>& scratch, bool copy) const {
    if (lie_together(key)) {
      return readable(key.size(), size, key_rows(all, head, key.begin), scratch, copy);
    }
    const Tile<A> target = scratch.tile(key.size(), size);
    for_each_block(key, problem_.pages.size, [&](Range page) {
      pack<T>(page.size(), size, key_rows(all, head, page.begin),
              target.from(page.begin - key.begin), 1);
    });
    return target;
  }

  // Such queries would leave most lanes of a tile empty. attention_few_queries.cpp serves them.
  // It rounds scores otherwise than backward does, which matters beside a mask such as -1e9. A call
  // that has a mask and may have a backward pass asks for the remainder.
  bool has_few_queries() const {
    return queries > 0 && queries <= 8 && visible({0, queries}).size() >= 32 &&
           problem_.options.dropout == 0 && problem_.remainder == nullptr;
  }

  // Narrow blocks follow the edge of a mask closely, which saves most in short sequences.
  int64_t query_block() const {
    const bool masked = highest_ < keys - 1 || lowest_ > 1 - queries;
    return masked && queries <= 4 * kQueryBlock ? 16 : kQueryBlock;
  }

  // The keys that any of these queries sees.
  Range visible(Range query) const {
    return {std::max<int64_t>(0, query.begin + lowest_), std::min(keys, query.end + highest_)};
  }

  // Multiply-adds of one head, for each feature.
  int64_t cost(Range query) const {
    return round_up(query.size(), kLanes<T>) * std::max<int64_t>(visible(query).size(), 1);
  }

  // `scaled_queries` is (head_size, queries), and `key_tile` starts at the sequence's first key.
  void multiply(Range key, Tile<const A> scaled_queries, Tile<const A> key_tile,
                Tile<A> products) const {
    gemm<A>(key.size(), products.row_stride, problem_.head_size, key_tile.from(key.begin),
            scaled_queries, products, false);
  }

  // Turns products into scores. `capped`, if given, gets them as they are before the biases.
  void score(int64_t head, Range query, Range key, Tile<A> scores, A* capped = nullptr) const {
    const ScoreTile<A> tile{scores, query, key, diagonal()};
    const VectorScore<A> score = score_of(head);
    score.cap(tile);
    if (capped != nullptr) {
      std::copy_n(scores.data, key.size() * scores.row_stride, capped);
    }
    score.add_biases(tile);
    if (key.end - 1 - query.begin > highest_ || key.begin - (query.end - 1) < lowest_) {
      hide(query, key, scores);
    }
  }

  void dropout_factors(int64_t head, Range query, Range key, Tile<A> factors) const {
    const Dropout dropout(problem_);
    const A factor = kept_factor<A, VectorMath>(problem_.options);
    const int64_t lanes = round_up(query.size(), kLanes<T>);
    std::array<uint32_t, kQueryBlock> query_hashes{};
    for (int64_t q = 0; q < lanes; ++q) {
      query_hashes[q] = dropout.query_hash(first_query + query.begin + q, head);
    }
    for (int64_t k = 0; k < key.size(); ++k) {
      const uint32_t key_hash = dropout.key_hash(first_key + key.begin + k, head);
      A* row = factors.row(k);
      for (int64_t q = 0; q < lanes; ++q) {
        row[q] = dropout.keeps(query_hashes[q], key_hash) ? factor : 0;
      }
    }
  }

 private:
  static Tile<const T> rows_of(const Heads& all, int64_t first, int64_t head) {
    return {static_cast<const T*>(all.data) + first * all.row_stride + head * all.head_stride,
            all.row_stride};
  }

  void hide(Range query, Range key, Tile<A> scores) const {
    const auto lane_of = [&](int64_t position) {
      return Vec<T>(static_cast<A>(std::clamp<int64_t>(position - query.begin, -1, kQueryBlock)));
    };
    const Vec<T> hidden(-kInfinity<T>);
    for (int64_t k = key.begin; k < key.end; ++k) {
      if (k - highest_ <= query.begin && k - lowest_ >= query.end - 1) {
        continue;
      }
      const Vec<T> first = lane_of(k - highest_);
      const Vec<T> last = lane_of(k - lowest_);
      Vec<T> lane = Vec<T>::arange(0, 1);
      A* row = scores.row(k - key.begin);
      for (int64_t q = 0; q < query.size(); q += kLanes<T>, lane = lane + Vec<T>(kLanes<T>)) {
        store(row + q, Vec<T>::blendv(fetch(row + q), hidden, (lane < first) | (lane > last)));
      }
    }
  }

  const Attention& problem_;
  const int64_t lowest_, highest_; // bounds on key - query
};

} // namespace jagged::kernels::cpu::CPU_CAPABILITY
