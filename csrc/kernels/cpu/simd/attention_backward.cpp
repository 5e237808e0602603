// Attention, backward: each tile of weights is made again from the saved logsumexp.
#include "kernels/cpu/parallel.h"
#include "kernels/cpu/simd/attention_bias_gradients.h"
#include "kernels/cpu/simd/attention_short.h"
#include "kernels/cpu/simd/entries.h"

namespace jagged::kernels::cpu::CPU_CAPABILITY {
namespace {

// A task writes the gradients of these queries and keys. Usually that is a whole sequence, in one
// sweep. A sequence too large for one thread becomes tasks of only queries or only keys, which
// repeat some tiles but add the same terms in the same order.
struct Task {
  int64_t sequence;
  Range query, key;
};

template <class T>
bool is_short(const Attention& problem, const Sequence<T>& sequence) {
  return std::is_same_v<Acc<T>, float> &&
         ShortHead::serves_backward(problem, sequence.queries, sequence.keys);
}

template <class T>
class Worker {
  using A = Acc<T>;
  using V = Vec<T>;

 public:
  Worker(const Attention& problem, const AttentionGradients& gradients, BiasGradients<T>& biases)
      : problem_(problem),
        gradients_(gradients),
        biases_(biases),
        is_plain_(ShortHead::is_plain(problem)),
        key_width_(round_up(problem.head_size, kLanes<T>)),
        value_width_(round_up(problem.value_size, kLanes<T>)) {}

  // Asks for what a later task will read and write, during the next call of run().
  void look_ahead(const Task& task, int64_t head) {
    ahead_.clear();
    if (task.query.size() <= Lookahead::kTiny) {
      return;
    }
    const Sequence<T> sequence(problem_, task.sequence);
    if (!is_short(problem_, sequence)) {
      return;
    }
    const int64_t size = problem_.head_size;
    const int64_t value_size = problem_.value_size;
    const auto by_query = [&](const Heads& all, int64_t width) {
      ahead_.add(sequence.query_rows(all, head), sequence.queries, width);
    };
    const auto by_key = [&](const Heads& all, int64_t width) {
      ahead_.add(sequence.key_rows(all, head), sequence.keys, width);
    };
    by_query(gradients_.output, value_size);
    by_query(Heads::contiguous(problem_.output, problem_.heads, value_size), value_size);
    by_query(problem_.query, size);
    by_key(problem_.key, size);
    by_key(problem_.value, value_size);
    by_query(Heads::contiguous(gradients_.query, problem_.heads, size), size);
    by_key(Heads::contiguous(gradients_.value, problem_.heads, value_size), value_size);
    by_key(Heads::contiguous(gradients_.key, problem_.heads, size), size);
  }

  void run(const Task& task, int64_t key_head) {
    const Sequence<T> sequence(problem_, task.sequence);
    if constexpr (std::is_same_v<A, float>) {
      if (is_short(problem_, sequence)) {
        return run_short(sequence, key_head);
      }
    }
    const int64_t size = problem_.head_size;
    const int64_t value_size = problem_.value_size;
    const bool copy = sequence.queries > kQueryBlock;
    keys_ = readable(sequence.keys, size, sequence.key_rows(problem_.key, key_head), key_scratch_,
                     copy || size != key_width_);
    values_ = readable(sequence.keys, value_size, sequence.key_rows(problem_.value, key_head),
                       value_scratch_, copy);
    key_sums_ = zeros(key_sum_scratch_, task.key.size(), key_width_);
    value_sums_ = zeros(value_sum_scratch_, task.key.size(), value_width_);

    const int64_t group = problem_.heads / problem_.key_heads;
    const Range swept = task.key.empty() ? task.query : Range{0, sequence.queries};
    for (int64_t head = key_head * group; head < (key_head + 1) * group; ++head) {
      for_each_block(swept, sequence.query_block(),
                     [&](Range query) { sweep(sequence, task, head, query); });
    }

    const int64_t first = sequence.first_key + task.key.begin;
    const auto scale = static_cast<A>(problem_.options.scale);
    unpack<T>(task.key.size(), size, key_sums_,
              result(gradients_.key, first, key_head, problem_.key_heads, size), scale);
    unpack<T>(task.key.size(), value_size, value_sums_,
              result(gradients_.value, first, key_head, problem_.key_heads, value_size));
  }

 private:
  static Tile<A> zeros(Scratch<A>& scratch, int64_t rows, int64_t width) {
    const Tile<A> tile = scratch.tile(rows, width);
    std::fill_n(tile.data, rows * width, A{0});
    return tile;
  }

  static Tile<T> result(void* data, int64_t row, int64_t head, int64_t heads, int64_t size) {
    return {static_cast<T*>(data) + (row * heads + head) * size, heads * size};
  }

  void run_short(const Sequence<T>& sequence, int64_t head) {
    const int64_t queries = sequence.queries;
    const int64_t keys = sequence.keys;
    const int64_t size = problem_.head_size;
    const int64_t value_size = problem_.value_size;
    const int64_t heads = problem_.heads;
    const int64_t slot = sequence.first_query * heads + head;
    const bool copy = queries > 2 * kQueryBlock;
    const auto grads = readable(queries, value_size, sequence.query_rows(gradients_.output, head),
                                grad_scratch_, copy);
    A* const deltas = delta_scratch_.tile(1, queries).data;
    for (int64_t q = 0; q < queries; ++q) {
      deltas[q] = delta_at(slot + q * heads, grads.row(q));
      static_cast<A*>(gradients_.delta)[slot + q * heads] = deltas[q];
    }
    const Tile<T> query = result(gradients_.query, sequence.first_query, head, heads, size);
    const Tile<T> key = result(gradients_.key, sequence.first_key, head, heads, size);
    const Tile<T> value = result(gradients_.value, sequence.first_key, head, heads, value_size);
    const ShortGradients sums{grads, deltas, writable(queries, size, query, query_sum_scratch_),
                              writable(keys, size, key, key_sum_scratch_),
                              writable(keys, value_size, value, value_sum_scratch_)};
    const Task whole{sequence.index, {0, queries}, {0, keys}};
    const auto differentiate_column = [&](Range own, Range seen, Tile<A> weights, Tile<A> dS) {
      read_logsumexp(slot + own.begin * heads, own.size());
      delta_.fill(0);
      std::copy_n(deltas + own.begin, own.size(), delta_.data());
      for_each_block(seen, kKeyBlock, [&](Range part) {
        const int64_t row = part.begin - seen.begin;
        differentiate(sequence, whole, head, {dS.from(row), own, part, sequence.diagonal()},
                      weights.from(row));
      });
    };
    short_.backward(
        {queries,
         keys,
         size,
         value_size,
         sequence.window(),
         static_cast<A>(problem_.options.scale),
         readable(queries, size, sequence.query_rows(problem_.query, head), query_scratch_, copy),
         readable(keys, size, sequence.key_rows(problem_.key, head), key_scratch_, copy),
         readable(keys, value_size, sequence.key_rows(problem_.value, head), value_scratch_, copy),
         {static_cast<A*>(problem_.logsumexp) + slot, heads}},
        sums, is_plain_ ? ShortAttention::Differentiate() : differentiate_column);
    settle<T>(queries, size, sums.query, query);
    settle<T>(keys, size, sums.key, key);
    settle<T>(keys, value_size, sums.value, value);
  }

  // One block of queries against its keys.
  void sweep(const Sequence<T>& sequence, const Task& task, int64_t head, Range query) {
    const bool wants_queries = !task.query.empty();
    Range seen = sequence.visible(query);
    if (!wants_queries) {
      seen = {std::max(seen.begin, task.key.begin), std::min(seen.end, task.key.end)};
      if (seen.empty()) {
        return;
      }
    }
    const int64_t count = query.size();
    const int64_t size = problem_.head_size;
    const int64_t value_size = problem_.value_size;
    const auto scale = static_cast<A>(problem_.options.scale);
    const auto query_rows = sequence.query_rows(problem_.query, head).from(query.begin);
    const auto grad_rows = sequence.query_rows(gradients_.output, head).from(query.begin);
    const Tile<const A> queries = pack(count, size, query_rows, query_scratch_);
    const Tile<const A> grads = pack(count, value_size, grad_rows, grad_scratch_);
    const Tile<A> query_lanes = pack(size, count, queries.transposed(), query_lane_scratch_, scale);
    const Tile<A> grad_lanes = pack(value_size, count, grads.transposed(), grad_lane_scratch_);
    read_forward_results((sequence.first_query + query.begin) * problem_.heads + head, count, grads,
                         wants_queries);

    const Tile<A> weights = weight_scratch_.tile(kKeyBlock, count);
    const Tile<A> dS = gradient_scratch_.tile(kKeyBlock, count);
    const Tile<A> query_sums = zeros(query_sum_scratch_, count, key_width_);
    for_each_block(seen, kKeyBlock, [&](Range key) {
      sequence.multiply(key, query_lanes, keys_, weights);
      gemm<A>(key.size(), dS.row_stride, value_size, values_.from(key.begin), grad_lanes, dS,
              false);
      differentiate(sequence, task, head, {dS, query, key, sequence.diagonal()}, weights);
      if (!task.key.empty()) {
        const int64_t row = key.begin - task.key.begin;
        gemm<A>(key.size(), value_width_, count, weights, grads, value_sums_.from(row), true);
        gemm<A>(key.size(), key_width_, count, dS, queries, key_sums_.from(row), true);
      }
      if (wants_queries) {
        gemm<A>(count, key_width_, key.size(), dS.transposed(), keys_.from(key.begin), query_sums,
                true);
      }
    });
    if (wants_queries) {
      unpack<T>(
          count, size, query_sums,
          result(gradients_.query, sequence.first_query + query.begin, head, problem_.heads, size),
          scale);
    }
  }

  // Scaled products become weights, and the weights' gradients become the products'.
  void differentiate(const Sequence<T>& sequence, const Task& task, int64_t head,
                     const ScoreTile<A>& dS, Tile<A> weights) {
    const int64_t keys = dS.key.size();
    const int64_t lanes = weights.row_stride;
    A* const capped =
        problem_.options.softcap != 0 ? capped_scratch_.tile(kKeyBlock, lanes).data : nullptr;
    sequence.score(head, dS.query, dS.key, weights, capped);
    if (problem_.options.dropout > 0) {
      const Tile<A> factors = factor_scratch_.tile(kKeyBlock, lanes);
      sequence.dropout_factors(head, dS.query, dS.key, factors);
      differentiate_weights<true>(keys, weights, dS.values, factors);
    } else {
      differentiate_weights<false>(keys, weights, dS.values, {});
    }
    if (!task.query.empty()) {
      biases_.add_for_queries(sequence, head, dS);
    }
    if (!task.key.empty()) {
      biases_.add_for_keys(sequence, head, dS);
    }
    if (capped != nullptr) {
      undo_cap(keys * lanes, capped, dS.values.data);
    }
  }

  C10_ALWAYS_INLINE A delta_at(int64_t slot, const A* grad) const {
    const int64_t size = problem_.value_size;
    const T* output = static_cast<const T*>(problem_.output) + slot * size;
    V sum(0);
    int64_t i = 0;
    for (; i + kLanes<T> <= size; i += kLanes<T>) {
      sum = at::vec::fmadd(fetch(output + i), fetch(grad + i), sum);
    }
    if (i < size) {
      sum = at::vec::fmadd(fetch(output + i, size - i), fetch(grad + i), sum);
    }
    const A delta = at::vec::vec_reduce_all<A>(std::plus{}, sum);
    const auto* logsumexp = static_cast<const A*>(gradients_.logsumexp);
    return logsumexp != nullptr ? delta - logsumexp[slot] : delta;
  }

  // Each query's logsumexp and delta. One task of those that share a query `reports` its delta.
  void read_forward_results(int64_t first_slot, int64_t count, Tile<const A> grads, bool reports) {
    read_logsumexp(first_slot, count);
    delta_.fill(0);
    for (int64_t q = 0; q < count; ++q) {
      const int64_t slot = first_slot + q * problem_.heads;
      delta_[q] = delta_at(slot, grads.row(q));
      if (reports) {
        static_cast<A*>(gradients_.delta)[slot] = delta_[q];
      }
    }
  }

  void read_logsumexp(int64_t first_slot, int64_t count) {
    logsumexp_.fill(kInfinity<T>);
    for (int64_t q = 0; q < count; ++q) {
      logsumexp_[q] = static_cast<const A*>(problem_.logsumexp)[first_slot + q * problem_.heads];
    }
  }

  // Scores become weights, and the weights' gradients, dP, become the scores', dS.
  template <bool kDropout>
  void differentiate_weights(int64_t keys, Tile<A> weights, Tile<A> dS, Tile<A> factors) const {
    const int64_t stride = weights.row_stride;
    const auto dropped = [&](V value, int64_t i) {
      return kDropout ? value * fetch(factors.data + i) : value;
    };
    if (problem_.options.silu) {
      for (int64_t i = 0; i < keys * stride; i += kLanes<T>) {
        const V score = fetch(weights.data + i);
        const V dP = dropped(fetch(dS.data + i), i);
        store(dS.data + i, dP * VectorScore<A>::silu_derivative(score));
        store(weights.data + i, dropped(VectorScore<A>::silu(score), i));
      }
      return;
    }
    for (int64_t q = 0; q < stride; q += kLanes<T>) {
      const V logsumexp = fetch(&logsumexp_[q]);
      const V delta = fetch(&delta_[q]);
#pragma GCC unroll 2
      for (int64_t i = q; i < keys * stride; i += stride) {
        const V weight = exp_negative(fetch(weights.data + i) - logsumexp);
        const V dP = dropped(fetch(dS.data + i), i);
        store(dS.data + i, weight * (dP - delta));
        store(weights.data + i, dropped(weight, i));
      }
    }
  }

  // From the gradients of capped scores to those of the scaled products.
  void undo_cap(int64_t count, const A* capped, A* dS) const {
    const A inverse = 1 / static_cast<A>(problem_.options.softcap);
    for (int64_t i = 0; i < count; i += kLanes<T>) {
      store(dS + i, fetch(dS + i) * VectorScore<A>::cap_derivative(fetch(capped + i), inverse));
    }
  }

  const Attention& problem_;
  const AttentionGradients& gradients_;
  BiasGradients<T>& biases_;
  const bool is_plain_;
  Lookahead ahead_;
  ShortAttention short_{ahead_};
  const int64_t key_width_, value_width_;
  Tile<const A> keys_{}, values_{};
  Tile<A> key_sums_{}, value_sums_{};
  Scratch<A> key_scratch_, value_scratch_, key_sum_scratch_, value_sum_scratch_;
  Scratch<A> query_scratch_, grad_scratch_, query_lane_scratch_, grad_lane_scratch_,
      query_sum_scratch_;
  Scratch<A> weight_scratch_, gradient_scratch_, factor_scratch_, capped_scratch_, delta_scratch_;
  alignas(64) std::array<A, kQueryBlock> logsumexp_{}, delta_{};
};

template <class T>
void backward(const Attention& problem, const AttentionGradients& gradients) {
  const auto cost_of = [&](int64_t i) {
    const Sequence<T> sequence(problem, i);
    return sequence.cost({0, sequence.queries}) * 3 * (problem.head_size + problem.value_size) *
           (problem.heads / problem.key_heads);
  };
  double total = 0;
  for (int64_t i = 0; i < problem.batch; ++i) {
    total += static_cast<double>(cost_of(i) * problem.key_heads);
  }
  // Splitting does 7 products in place of 5, so it pays only well beyond one thread's share.
  const double too_large = 1.4 * total / static_cast<double>(thread_count());

  std::vector<Task> tasks;
  TaskQueue queue;
  const auto add = [&](const Task& task, int64_t cost) {
    tasks.push_back(task);
    for (int64_t head = 0; head < problem.key_heads; ++head) {
      queue.add(cost);
    }
  };
  for (const int64_t i : longest_first(problem.queries.offsets, problem.batch)) {
    const Sequence<T> sequence(problem, i);
    const Range queries{0, sequence.queries};
    const Range keys{0, sequence.keys};
    const int64_t cost = cost_of(i);
    if (static_cast<double>(cost) <= too_large || std::min(queries.end, keys.end) <= kPart ||
        is_short(problem, sequence)) {
      add({i, queries, keys}, cost);
      continue;
    }
    for_each_block(queries, kPart,
                   [&](Range part) { add({i, part, {0, 0}}, cost / queries.end * part.size()); });
    for_each_block(keys, kPart,
                   [&](Range part) { add({i, {0, 0}, part}, cost / keys.end * part.size()); });
  }
  BiasGradients<T> biases(problem, gradients);
  queue.run([&] {
    Worker<T> worker(problem, gradients, biases);
    queue.drain([&](int64_t task) {
      const int64_t next = std::min(task + 1, std::ssize(tasks) * problem.key_heads - 1);
      worker.look_ahead(tasks[next / problem.key_heads], next % problem.key_heads);
      worker.run(tasks[task / problem.key_heads], task % problem.key_heads);
    });
  });
  biases.finish();
}

} // namespace

void attention_backward(const Attention& problem, const AttentionGradients& gradients) {
  Types::floating(problem.dtype, [&]<class T>() { backward<T>(problem, gradients); });
}

} // namespace jagged::kernels::cpu::CPU_CAPABILITY
