// What the two attention kernels share: tiles of masked scores.
//
// A tile has a row for each key and a lane for each query. Softmax then runs down the columns, with
// no horizontal step, and keys and values are read as they lie.
#pragma once

#include "kernels/cpu/simd/tiles.h"
#include "kernels/dropout.h"

namespace jagged::kernels::cpu::CPU_CAPABILITY {

constexpr int64_t kQueryBlock = 48;
constexpr int64_t kKeyBlock = 96;

// One sequence of an attention problem.
template <class T>
class Sequence {
  using A = Acc<T>;

 public:
  const int64_t first_query, queries, first_key, keys;

  Sequence(const Attention& problem, int64_t index)
      : first_query(problem.query_offsets[index]),
        queries(problem.query_offsets[index + 1] - first_query),
        first_key(problem.key_offsets[index]),
        keys(problem.key_offsets[index + 1] - first_key),
        problem_(problem),
        index_(index),
        lowest_((problem.align_end ? keys - queries : 0) - problem.left),
        highest_((problem.align_end ? keys - queries : 0) + problem.right) {}

  Tile<const T> query_rows(const Heads& all, int64_t head) const {
    return rows_of(all, first_query, head);
  }
  Tile<const T> key_rows(const Heads& all, int64_t head) const {
    return rows_of(all, first_key, head);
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
  void score(int64_t head, Range query, Range key, Tile<const A> scaled_queries,
             Tile<const A> key_tile, Tile<A> scores) const {
    const int64_t lanes = round_up(query.size(), kLanes<T>);
    gemm<A>(key.size(), lanes, problem_.head_size, key_tile.from(key.begin), scaled_queries, scores,
            false);
    if (problem_.bias != nullptr) {
      add_bias(head, query, key, scores);
    }
    if (key.end - 1 - query.begin > highest_ || key.begin - (query.end - 1) < lowest_) {
      hide(query, key, scores);
    }
  }

  void dropout_factors(int64_t head, Range query, Range key, Tile<A> factors) const {
    const Dropout<A> dropout(problem_);
    const int64_t lanes = round_up(query.size(), kLanes<T>);
    std::array<uint32_t, kQueryBlock> query_hashes{};
    for (int64_t q = 0; q < lanes; ++q) {
      query_hashes[q] = dropout.query_hash(first_query + query.begin + q, head);
    }
    for (int64_t k = 0; k < key.size(); ++k) {
      const uint32_t key_hash = dropout.key_hash(first_key + key.begin + k, head);
      A* row = factors.row(k);
      for (int64_t q = 0; q < lanes; ++q) {
        row[q] = dropout.factor(query_hashes[q], key_hash);
      }
    }
  }

 private:
  static Tile<const T> rows_of(const Heads& all, int64_t first, int64_t head) {
    return {static_cast<const T*>(all.data) + first * all.row_stride + head * all.head_stride,
            all.row_stride};
  }

  void add_bias(int64_t head, Range query, Range key, Tile<A> scores) const {
    const A* bias =
        static_cast<const A*>(problem_.bias) + head * problem_.bias_head_stride + key.begin;
    const bool pairwise = problem_.pair_offsets != nullptr;
    bias += pairwise ? problem_.pair_offsets[index_] + query.begin * keys : first_key;
    for (int64_t k = 0; k < key.size(); ++k) {
      A* row = scores.row(k);
      for (int64_t q = 0; pairwise && q < query.size(); ++q) {
        row[q] += bias[q * keys + k];
      }
      for (int64_t q = 0; !pairwise && q < query.size(); q += kLanes<T>) {
        store(row + q, fetch(row + q) + Vec<T>(bias[k]));
      }
    }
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
  const int64_t index_;
  const int64_t lowest_, highest_; // bounds on key - query
};

// Calls body(part) on the parts of `range` that lie between multiples of `step`.
template <class Body>
C10_ALWAYS_INLINE void for_each_block(Range range, int64_t step, const Body& body) {
  for (int64_t begin = range.begin; begin < range.end;) {
    const int64_t end = std::min(range.end, (begin / step + 1) * step);
    body(Range{begin, end});
    begin = end;
  }
}

} // namespace jagged::kernels::cpu::CPU_CAPABILITY
