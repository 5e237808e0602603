// A column of scores has a row for each key, and a lane for each of a vector's worth of queries.
//
// Short sequences would leave many of those lanes empty or masked. So the products are made for
// half a column at a time: each query has two lanes, for its even and its odd features.
#include "kernels/cpu/simd/attention_short.h"

#include "kernels/common/score.h"

#include <bit>
#include <cstring>

namespace jagged::kernels::cpu::CPU_CAPABILITY {
namespace {

using V = Vec<float>;
constexpr int64_t kMostKeys = 512;
constexpr int64_t kMostInBackward = 256; // queries or keys
constexpr int64_t kWidth = V::size();
constexpr int64_t kHalf = kWidth / 2;
// A block of this many rows by two vectors stays in registers.
constexpr int kRows = kRegisterBytes == 64 ? 8 : 4;

template <int N>
using Block = std::array<V, size_t{kRows} * N>;

template <int N>
C10_ALWAYS_INLINE Block<N> zeros() {
  Block<N> sums;
  unroll<kRows * N>([&](auto i) C10_ALWAYS_INLINE_ATTRIBUTE { sums[i] = V(0); });
  return sums;
}

// Adds the outer product of the vectors left(0), left(1), ... and the N vectors at `right`.
template <int N, class Left>
C10_ALWAYS_INLINE void add_outer(Block<N>& sums, const Left& left, const float* right) {
  std::array<V, N> vectors;
  unroll<N>([&](auto n) C10_ALWAYS_INLINE_ATTRIBUTE { vectors[n] = fetch(right + n * kWidth); });
  unroll<kRows>([&](auto r) C10_ALWAYS_INLINE_ATTRIBUTE {
    const V factor(left(r));
    unroll<N>([&](auto n) C10_ALWAYS_INLINE_ATTRIBUTE {
      sums[r * N + n] = at::vec::fmadd(factor, vectors[n], sums[r * N + n]);
    });
  });
}

// Two adjacent features are moved about as one double.
using Pairs = Vec<double>;

C10_ALWAYS_INLINE V repeated_pair(const float* from) {
  double pair = 0;
  std::memcpy(&pair, from, sizeof(pair));
  return at::vec::cast<float>(Pairs(pair));
}

// Adds up the two lanes of each query, in the two halves of a column.
C10_ALWAYS_INLINE V joined(const V& first, const V& second) {
#ifdef CPU_CAPABILITY_AVX2
  const __m256d sums = _mm256_castps_pd(_mm256_hadd_ps(first, second));
  return _mm256_castpd_ps(_mm256_permute4x64_pd(sums, 0b11011000));
#else
  const auto [even, odd] = at::vec::deinterleave2(first, second);
  return even + odd;
#endif
}

// Up to a column's worth of rows. For each pair of features, it has a vector for each half.
const float* as_lanes(const Tile<const float>& rows, int64_t count, int64_t size, float scale,
                      Scratch<float>& scratch) {
  static constexpr std::array<float, kWidth> kZeros{};
  float* const lanes = scratch.tile(size, kWidth).data;
  for (int64_t first = 0; first < count; first += kHalf) {
    for (int64_t d = 0; d < size; d += kWidth) {
      std::array<Pairs, kHalf> square;
      unroll<kHalf>([&](auto i) C10_ALWAYS_INLINE_ATTRIBUTE {
        const float* part = first + i < count ? rows.row(first + i) + d : kZeros.data();
        square[i] = at::vec::cast<double>(fetch(part) * V(scale));
      });
      // Perfect shuffles transpose it.
      unroll<std::countr_zero(uint64_t{kHalf})>([&](auto) C10_ALWAYS_INLINE_ATTRIBUTE {
        const std::array<Pairs, kHalf> before = square;
        unroll<kHalf / 2>([&](auto i) C10_ALWAYS_INLINE_ATTRIBUTE {
          std::tie(square[2 * i], square[2 * i + 1]) =
              at::vec::interleave2(before[i], before[i + kHalf / 2]);
        });
      });
      unroll<kHalf>([&](auto i) C10_ALWAYS_INLINE_ATTRIBUTE {
        store(lanes + (d + 2 * i) * kWidth + 2 * first, at::vec::cast<float>(square[i]));
      });
    }
  }
  return lanes;
}

// The dot products of a block of rows with N halves of a column. Rows beyond `last` repeat it.
template <int N>
C10_ALWAYS_INLINE Block<N> half_products(Tile<const float> rows, int64_t first, int64_t last,
                                         int64_t size, const float* lanes, Lookahead& ahead) {
  constexpr int kPairs = std::min<int>(4, kHalf);
  std::array<const float*, kRows> row;
  unroll<kRows>([&](auto r)
                    C10_ALWAYS_INLINE_ATTRIBUTE { row[r] = rows.row(std::min(first + r, last)); });
  Block<N> sums = zeros<N>();
  Lookahead::Cursor cursor = ahead.cursor;
  for (int64_t d = 0; d < size; d += int64_t{2} * kPairs) {
    unroll<N * kRows / 8>([&](auto) C10_ALWAYS_INLINE_ATTRIBUTE { cursor.step(); });
    unroll<kPairs>([&](auto i) C10_ALWAYS_INLINE_ATTRIBUTE {
      add_outer<N>(
          sums,
          [&](auto r) C10_ALWAYS_INLINE_ATTRIBUTE { return repeated_pair(row[r] + d + 2 * i); },
          lanes + (d + 2 * i) * kWidth);
    });
  }
  ahead.cursor.next = cursor.next;
  return sums;
}

// Calls body(N, first feature) on parts of N vectors, which cover a row.
template <class Body>
C10_ALWAYS_INLINE void across(int64_t size, const Body& body) {
  int64_t d = 0;
  for (; d + 2 * kWidth <= size; d += 2 * kWidth) {
    body(std::integral_constant<int, 2>{}, d);
  }
  if (d < size) {
    body(std::integral_constant<int, 1>{}, d);
  }
}

// From the last row up, so that the rows beyond `count` can land on one that is written later.
template <int N, class Factor>
C10_ALWAYS_INLINE void write(const Block<N>& sums, Tile<float> target, int64_t count,
                             const Factor& factor) {
  unroll<kRows>([&](auto i) C10_ALWAYS_INLINE_ATTRIBUTE {
    constexpr int64_t kRow = kRows - 1 - i;
    float* row = target.row(std::min(kRow, count - 1));
    const V scale(factor(kRow));
    unroll<N>([&](auto n) C10_ALWAYS_INLINE_ATTRIBUTE {
      store(row + n * kWidth, sums[kRow * N + n] * scale);
    });
  });
}

Range keys_of(const ShortHead& head, int64_t first, int64_t count) {
  return {std::max<int64_t>(first + head.window.begin, 0),
          std::min(std::min(first + count, head.queries) + head.window.end - 1, head.keys)};
}

// For a block of queries, the sum of the rows that they see, each times its entry in a column.
C10_NOINLINE void mix(const ShortHead& head, int64_t first, const float* column,
                      const Tile<const float>& rows, int64_t size, const Tile<float>& target,
                      const float* factors, Lookahead& ahead) {
  const Range seen = keys_of(head, first, kRows);
  const int64_t count = head.queries - first;
  across(size, [&](auto n, int64_t d) C10_ALWAYS_INLINE_ATTRIBUTE {
    Block<n> sums = zeros<n>();
    const float* weights = column + seen.begin * kWidth + first % kWidth;
    const float* row = rows.row(seen.begin) + d;
    Lookahead::Cursor cursor = ahead.cursor;
    for (int64_t k = seen.begin; k < seen.end; ++k, weights += kWidth, row += rows.row_stride) {
      if (k % 2 == 0) {
        cursor.step();
      }
      add_outer<n>(sums, [&](auto r) C10_ALWAYS_INLINE_ATTRIBUTE { return weights[r]; }, row);
    }
    ahead.cursor.next = cursor.next;
    write<n>(sums, target.from(first, d), count, [&](int64_t r) { return factors[r]; });
  });
}

// Hides the pairs of a block of keys and a vector of queries that lie outside the window.
class Window {
 public:
  Window(const ShortHead& head, int64_t query, int64_t key)
      : cuts_(key + kRows - 1 - query >= head.window.end ||
              key - (query + kWidth - 1) < head.window.begin),
        rows_(head.keys - key),
        distances_(V::arange(static_cast<float>(key - query), -1)),
        lowest_(static_cast<float>(head.window.begin)),
        highest_(static_cast<float>(head.window.end - 1)) {}

  bool cuts() const { return cuts_; }

  C10_ALWAYS_INLINE V hide(int64_t row, const V& scores) const {
    const V distances = distances_ + V(static_cast<float>(std::min(row, rows_ - 1)));
#ifdef CPU_CAPABILITY_AVX512
    const __mmask16 above = _mm512_cmp_ps_mask(distances, lowest_, _CMP_GE_OQ);
    const __mmask16 seen = _mm512_mask_cmp_ps_mask(above, distances, highest_, _CMP_LE_OQ);
    return _mm512_mask_mov_ps(V(-kInfinity<float>), seen, scores);
#else
    return V::blendv(scores, V(-kInfinity<float>), (distances < lowest_) | (distances > highest_));
#endif
  }

 private:
  bool cuts_;
  int64_t rows_;
  V distances_, lowest_, highest_;
};

// A vector's worth of queries, and the keys that they see.
class Column {
 public:
  const Range query, keys;

  Column(const ShortHead& head, int64_t first)
      : query{first, std::min(first + kWidth, head.queries)},
        keys(keys_of(head, first, kWidth)),
        head_(head),
        first_half_end_(keys_of(head, first, kHalf).end),
        second_half_begin_(query.size() > kHalf ? first + kHalf + head.window.begin : kNever) {}

  // The keys, from the start of the first one's block.
  Range blocks() const {
    return keys.empty() ? Range{} : Range{keys.begin / kRows * kRows, keys.end};
  }

  // For a block of keys. A half that sees none of them gets zeros.
  C10_ALWAYS_INLINE Block<1> products(Tile<const float> rows, int64_t key, int64_t size,
                                      const float* lanes, Lookahead& ahead) const {
    const bool in_first = key < first_half_end_;
    const bool in_second = key + kRows > second_half_begin_;
    Block<1> result;
    if (in_first && in_second) {
      const Block<2> sums = half_products<2>(rows, key, head_.keys - 1, size, lanes, ahead);
      unroll<kRows>([&](auto r) C10_ALWAYS_INLINE_ATTRIBUTE {
        result[r] = joined(sums[2 * r], sums[2 * r + 1]);
      });
      return result;
    }
    const Block<1> sums =
        half_products<1>(rows, key, head_.keys - 1, size, lanes + (in_first ? 0 : kWidth), ahead);
    const V own = (V::arange(0, 1) < V(kHalf)) ^ (V(in_first ? 1 : 0) == V(0));
    unroll<kRows>([&](auto r)
                      C10_ALWAYS_INLINE_ATTRIBUTE { result[r] = joined(sums[r], sums[r]) & own; });
    return result;
  }

  // Hides the scores of a block that lie outside the window.
  C10_ALWAYS_INLINE void hide(int64_t key, Block<1>& scores) const {
    if (const Window window(head_, query.begin, key); window.cuts()) {
      unroll<kRows>([&](auto r)
                        C10_ALWAYS_INLINE_ATTRIBUTE { scores[r] = window.hide(r, scores[r]); });
    }
  }

 private:
  static constexpr int64_t kNever = std::numeric_limits<int64_t>::max();

  const ShortHead& head_;
  const int64_t first_half_end_, second_half_begin_;
};

C10_ALWAYS_INLINE void keep(const Block<1>& block, float* to) {
  unroll<kRows>([&](auto r) C10_ALWAYS_INLINE_ATTRIBUTE { store(to + r * kWidth, block[r]); });
}

bool has_mask(const ShortHead& head) {
  return head.window.end < head.keys || head.window.begin > 1 - head.queries;
}

// Turns a column of scores into weights, and writes the logsumexp. Returns the inverse of their
// sum.
V softmax(const ShortHead& head, Range query, float* column, const V& peak) {
  const Range keys = keys_of(head, query.begin, kWidth);
  V sum(0);
#pragma GCC unroll 2
  for (int64_t k = keys.begin; k < keys.end; ++k) {
    const V weight = exp_negative(fetch(column + k * kWidth) - peak);
    sum = sum + weight;
    store(column + k * kWidth, weight);
  }
  const V blind = sum == V(0);
  alignas(64) std::array<float, kWidth> logsumexp;
  store(logsumexp.data(), V::blendv(peak + sum.log(), V(kInfinity<float>), blind));
  for (int64_t q = 0; q < query.size(); ++q) {
    *head.logsumexp.row(query.begin + q) = logsumexp[q];
  }
  return V::blendv(sum.reciprocal(), V(0), blind);
}

bool has_whole_vectors(const Attention& problem) {
  return problem.head_size % kWidth == 0 && problem.value_size % kWidth == 0;
}

} // namespace

// The long kernels round scores otherwise. Beside a mask such as -1e9, for which a call asks for
// the remainder, both passes must round alike.
bool ShortHead::serves_forward(const Attention& problem, int64_t queries, int64_t keys) {
  return problem.remainder != nullptr ? serves_backward(problem, queries, keys)
                                      : has_whole_vectors(problem) && keys <= kMostKeys;
}

bool ShortHead::serves_backward(const Attention& problem, int64_t queries, int64_t keys) {
  return has_whole_vectors(problem) && problem.heads == problem.key_heads &&
         std::max(queries, keys) <= kMostInBackward;
}

bool ShortHead::is_plain(const Attention& problem) {
  const auto is_given = [&](auto table) { return static_cast<bool>(problem.tables.*table); };
  return std::ranges::none_of(AttentionTables<HeadTable>::kAll, is_given) &&
         is_plain_softmax(problem.options) && problem.remainder == nullptr;
}

void ShortAttention::forward(const ShortHead& given, Tile<float> output, Weigh weigh) {
  const ShortHead head = given; // a copy, which the compiler knows that no store changes
  const bool is_masked = !weigh && has_mask(head);
  const Tile<float> weights = weights_.tile(round_up(head.keys, kRows), kWidth);
  for (int64_t first = 0; first < head.queries; first += kWidth) {
    const Column column(head, first);
    const float* lanes = as_lanes(head.query.from(first), column.query.size(), head.head_size,
                                  head.scale, query_lanes_);
    V peak(std::numeric_limits<float>::lowest());
    const Range blocks = column.blocks();
    for (int64_t key = blocks.begin; key < blocks.end; key += kRows) {
      Block<1> scores = column.products(head.key, key, head.head_size, lanes, ahead_);
      if (is_masked) {
        column.hide(key, scores);
      }
      unroll<kRows>(
          [&](auto r) C10_ALWAYS_INLINE_ATTRIBUTE { peak = at::vec::clamp_min(peak, scores[r]); });
      keep(scores, weights.row(key));
    }

    alignas(64) std::array<float, kWidth> inverse;
    const float* factors = inverse.data();
    if (weigh) {
      factors = weigh(column.query, column.keys,
                      weights.from(column.keys.empty() ? 0 : column.keys.begin));
    } else {
      store(inverse.data(), softmax(head, column.query, weights.data, peak));
    }
    for (int64_t q = 0; q < column.query.size(); q += kRows) {
      mix(head, first + q, weights.data, head.value, head.value_size, output, factors + q, ahead_);
    }
  }
}

void ShortAttention::backward(const ShortHead& given, const ShortGradients& given_gradients,
                              Differentiate differentiate) {
  const ShortHead head = given;
  const ShortGradients gradients = given_gradients;
  const bool is_masked = has_mask(head);
  std::array<float, kRows> scales;
  scales.fill(head.scale);
  const int64_t vectors = ceil_div(head.queries, kWidth);
  const Tile<float> weights = weights_.tile(vectors, round_up(head.keys, kRows) * kWidth);
  const Tile<float> dS = score_gradients_.tile(vectors, weights.row_stride);

  for (int64_t first = 0; first < head.queries; first += kWidth) {
    const Column column(head, first);
    const int64_t count = column.query.size();
    const Tile<float> own_weights{weights.row(first / kWidth), kWidth};
    const Tile<float> own_dS{dS.row(first / kWidth), kWidth};
    const float* lanes =
        as_lanes(head.query.from(first), count, head.head_size, head.scale, query_lanes_);
    const float* grads =
        as_lanes(gradients.output.from(first), count, head.value_size, 1, grad_lanes_);
    alignas(64) std::array<float, kWidth> logsumexp;
    logsumexp.fill(kInfinity<float>);
    for (int64_t q = 0; q < count; ++q) {
      logsumexp[q] = *head.logsumexp.row(first + q);
    }
    const V delta = fetch(gradients.delta + first, count);
    const Range blocks = column.blocks();
    for (int64_t key = blocks.begin; key < blocks.end; key += kRows) {
      Block<1> scores = column.products(head.key, key, head.head_size, lanes, ahead_);
      if (!differentiate) {
        if (is_masked) {
          column.hide(key, scores);
        }
        unroll<kRows>([&](auto r) C10_ALWAYS_INLINE_ATTRIBUTE {
          scores[r] = exp_negative(scores[r] - fetch(logsumexp.data()));
        });
      }
      keep(scores, own_weights.row(key));
      Block<1> dP = column.products(head.value, key, head.value_size, grads, ahead_);
      if (!differentiate) {
        unroll<kRows>([&](auto r) C10_ALWAYS_INLINE_ATTRIBUTE {
          dP[r] = fetch(own_weights.row(key + r)) * (dP[r] - delta);
        });
      }
      keep(dP, own_dS.row(key));
    }
    if (differentiate && !blocks.empty()) { // The keys' gradients read whole blocks of keys.
      differentiate(column.query, {blocks.begin, std::min(round_up(blocks.end, kRows), head.keys)},
                    own_weights.from(blocks.begin), own_dS.from(blocks.begin));
    }
    for (int64_t q = first; q < column.query.end; q += kRows) {
      mix(head, q, own_dS.data, head.key, head.head_size, gradients.query, scales.data(), ahead_);
    }
  }

  // For a block of keys, the sum of the rows of the queries that see them.
  const auto collect = [&](int64_t key, const Tile<float>& tile, const Tile<const float>& rows,
                           int64_t size, const Tile<float>& target, float factor) {
    const int64_t last = std::min(key + kRows, head.keys) - 1;
    const Range seeing{std::max<int64_t>(key - head.window.end + 1, 0),
                       std::min(last - head.window.begin + 1, head.queries)};
    across(size, [&](auto n, int64_t d) C10_ALWAYS_INLINE_ATTRIBUTE {
      Block<n> sums = zeros<n>();
      const float* row = rows.row(seeing.begin) + d;
      Lookahead::Cursor cursor = ahead_.cursor;
      for (auto q = static_cast<uint64_t>(seeing.begin); std::cmp_less(q, seeing.end);
           ++q, row += rows.row_stride) {
        if (q % 2 == 0) {
          cursor.step();
        }
        const float* cells = tile.data + q / kWidth * tile.row_stride + key * kWidth + q % kWidth;
        add_outer<n>(
            sums, [&](auto r) C10_ALWAYS_INLINE_ATTRIBUTE { return cells[r * kWidth]; }, row);
      }
      ahead_.cursor.next = cursor.next;
      write<n>(sums, target.from(key, d), head.keys - key, [&](int64_t) { return factor; });
    });
  };
  for (int64_t key = 0; key < head.keys; key += kRows) {
    collect(key, weights, gradients.output, head.value_size, gradients.value, 1);
    collect(key, dS, head.query, head.head_size, gradients.key, head.scale);
  }
}

} // namespace jagged::kernels::cpu::CPU_CAPABILITY
