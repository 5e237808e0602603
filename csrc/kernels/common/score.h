// From the product of a query and a key to a score, and from there to a weight. The attention
// kernels of every device use these functions, forward and backward.
//
// Each device brings a Tile of scores, which works on numbers or on vectors of them. It has:
//   map(f)              replaces each score s with f(s)
//   add_by_distance(f)  adds f(the key's distance from the query)
//   add_by_key(f)       adds f(the key's position)
//   add_by_pair(f)      adds f(the query's position, the key's position), a reference into a matrix
//                       with a row for each query
// It also brings a Math, with tanh(x), sigmoid(x), inverse(x) and finite(x), which turns -infinity
// into the lowest finite number.
#pragma once

#include "kernels/common/attention.h"

#ifdef __CUDACC__
#define JAGGED_ANY_DEVICE __device__ __forceinline__
#else
#define JAGGED_ANY_DEVICE [[gnu::always_inline]] inline
#endif

namespace jagged::kernels {

// Whether the options ask only for a scale, a window and a softmax, which some kernels apply
// without this file.
constexpr bool is_plain_softmax(const AttentionOptions& options) {
  return options.dropout == 0 && options.softcap == 0 && !options.silu;
}

// What dropout multiplies the weights that it keeps by.
template <class A, class Math>
JAGGED_ANY_DEVICE A kept_factor(const AttentionOptions& options) {
  return options.dropout < 1 ? Math::inverse(static_cast<A>(1 - options.dropout)) : 0;
}

// One head of one sequence, in the accumulation type A.
template <class A, class Math>
struct Score {
  const Attention& problem;
  int64_t head;
  Range keys; // their rows in the batch
  int64_t first_pair;

  // The first step: applies the soft cap to the scaled products.
  template <class Tile>
  JAGGED_ANY_DEVICE void cap(Tile& scores) const {
    if (problem.options.softcap != 0) {
      const auto limit = static_cast<A>(problem.options.softcap);
      const A inverse = Math::inverse(limit);
      scores.map([&]<class V>(V score) { return V(limit) * Math::tanh(score * V(inverse)); });
    }
  }

  // The derivative of cap(), from its result and 1 / softcap.
  template <class V>
  JAGGED_ANY_DEVICE static V cap_derivative(V capped, A inverse) {
    const V tanh = capped * V(inverse);
    return V(1) - tanh * tanh;
  }

  // The second step, after cap().
  template <class Tile>
  JAGGED_ANY_DEVICE void add_biases(Tile& scores) const {
    const AttentionTables<HeadTable>& tables = problem.tables;
    if (tables.alibi_slopes) {
      const A slope = *tables.alibi_slopes.row<A>(head);
      scores.add_by_distance([&](auto d) { return slope * static_cast<A>(d < 0 ? d : -d); });
    }
    if (tables.relative_bias) {
      const A* bias = tables.relative_bias.row<A>(head);
      scores.add_by_distance([&](auto d) { return bias[relative_entry(d)]; });
    }
    if (tables.key_bias) {
      const A* bias = tables.key_bias.row<A>(head) + keys.begin;
      scores.add_by_key([&](auto key) { return bias[key]; });
    }
    if (tables.pair_bias) {
      const A* bias = tables.pair_bias.row<A>(head) + first_pair;
      scores.add_by_pair(
          [&](auto query, auto key) -> const A& { return bias[query * keys.size() + key]; });
    }
  }

  template <class Index>
  JAGGED_ANY_DEVICE Index relative_entry(Index distance) const {
    const auto reach = static_cast<Index>(problem.tables.relative_bias.size / 2);
    return std::min<Index>(std::max<Index>(distance, -reach), reach) + reach;
  }

  // The weight of a score under silu, and its derivative. Both are 0 for a hidden key.
  template <class V>
  JAGGED_ANY_DEVICE static V silu(V score) {
    return Math::finite(score) * Math::sigmoid(score);
  }
  template <class V>
  JAGGED_ANY_DEVICE static V silu_derivative(V score) {
    const V sigmoid = Math::sigmoid(score);
    return sigmoid * (V(1) + Math::finite(score) * (V(1) - sigmoid));
  }
};

} // namespace jagged::kernels
