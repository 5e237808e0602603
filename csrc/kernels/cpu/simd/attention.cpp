// Attention, forward: softmax runs online over blocks of keys, so scores never outgrow one tile.
#include "kernels/cpu/parallel.h"
#include "kernels/cpu/simd/attention_few_queries.h"
#include "kernels/cpu/simd/attention_scores.h"
#include "kernels/cpu/simd/attention_short.h"
#include "kernels/cpu/simd/entries.h"

namespace jagged::kernels::cpu::CPU_CAPABILITY {
namespace {

constexpr int64_t kTaskQueries = 16 * kQueryBlock;

struct Task {
  int64_t sequence;
  Range query;
};

template <class T>
class Worker {
  using A = Acc<T>;
  using V = Vec<T>;

 public:
  explicit Worker(const Attention& problem)
      : problem_(problem), is_plain_(ShortHead::is_plain(problem)) {}

  // Asks for what a later task will read and write, during the next call of run().
  void look_ahead(const Task& task, int64_t head) {
    ahead_.clear();
    if (task.query.size() <= Lookahead::kTiny) {
      return;
    }
    const Sequence<T> sequence(problem_, task.sequence);
    const int64_t key_head = head / (problem_.heads / problem_.key_heads);
    const Range seen{0, std::max<int64_t>(sequence.visible(task.query).end, 0)};
    const int64_t keys = sequence.lie_together(seen) ? seen.end : 0;
    const auto own_rows = [&](const Heads& all) {
      return sequence.query_rows(all, head).from(task.query.begin);
    };
    ahead_.add(own_rows(problem_.query), task.query.size(), problem_.head_size);
    ahead_.add(sequence.key_rows(problem_.key, key_head), keys, problem_.head_size);
    ahead_.add(sequence.key_rows(problem_.value, key_head), keys, problem_.value_size);
    ahead_.add(own_rows(Heads::contiguous(problem_.output, problem_.heads, problem_.value_size)),
               task.query.size(), problem_.value_size);
  }

  void run(const Task& task, int64_t head) {
    const Sequence<T> sequence(problem_, task.sequence);
    const int64_t key_head = head / (problem_.heads / problem_.key_heads);
    // Rows of one head lie far apart and collide in the cache. A copy pays if they are read often.
    const bool copy = task.query.size() > 8 * kQueryBlock;
    const int64_t seen = std::max<int64_t>(sequence.visible(task.query).end, 0);
    const auto keys =
        sequence.read_keys(problem_.key, problem_.head_size, key_head, {0, seen}, keys_, copy);
    const auto values = sequence.read_keys(problem_.value, problem_.value_size, key_head, {0, seen},
                                           values_, copy || problem_.value_size % kLanes<T> != 0);
    if constexpr (std::is_same_v<A, float>) {
      if (ShortHead::serves_forward(problem_, sequence.queries, sequence.keys)) {
        return attend_short(sequence, head, task.query, seen, keys, values);
      }
    }
    for_each_block(task.query, sequence.query_block(),
                   [&](Range query) { attend(sequence, head, query, keys, values); });
  }

 private:
  void attend_short(const Sequence<T>& sequence, int64_t head, Range query, int64_t key_count,
                    Tile<const A> keys, Tile<const A> values) {
    const int64_t count = query.size();
    const int64_t size = problem_.value_size;
    const int64_t slot = (sequence.first_query + query.begin) * problem_.heads + head;
    const auto rows = sequence.query_rows(problem_.query, head).from(query.begin);
    const Tile<T> output{static_cast<T*>(problem_.output) + slot * size, problem_.heads * size};
    const Tile<A> sums = writable(count, size, output, sums_);
    const auto weigh_column = [&](Range own, Range key, Tile<A> column) {
      own = {query.begin + own.begin, query.begin + own.end};
      start(sequence.sink(head));
      weigh(sequence, head, own, key, column);
      finish(slot + (own.begin - query.begin) * problem_.heads, own.size());
      return row_sum_.data();
    };
    short_.forward({count,
                    key_count,
                    problem_.head_size,
                    size,
                    sequence.window(query.begin),
                    static_cast<A>(problem_.options.scale),
                    readable(count, problem_.head_size, rows, queries_, false),
                    keys,
                    values,
                    {static_cast<A*>(problem_.logsumexp) + slot, problem_.heads}},
                   sums, is_plain_ ? ShortAttention::Weigh() : weigh_column);
    settle<T>(count, size, sums, output);
  }

  void attend(const Sequence<T>& sequence, int64_t head, Range query, Tile<const A> keys,
              Tile<const A> values) {
    const int64_t count = query.size();
    const int64_t width = round_up(problem_.value_size, kLanes<T>);
    const auto rows = sequence.query_rows(problem_.query, head).from(query.begin);
    const Tile<A> queries = pack(problem_.head_size, count, rows.transposed(), queries_,
                                 static_cast<A>(problem_.options.scale));
    const Tile<A> weights = weights_.tile(kKeyBlock, count);
    const Tile<A> sums = sums_.tile(count, width);
    start(sequence.sink(head));

    bool started = false;
    for_each_block(sequence.visible(query), kKeyBlock, [&](Range key) {
      sequence.multiply(key, queries, keys, weights);
      weigh(sequence, head, query, key, weights);
      for (int64_t q = 0; started && q < count; ++q) {
        if (decay_[q] != 1) {
          unpack<A>(1, width, sums.from(q), sums.from(q), decay_[q]);
        }
      }
      gemm<A>(count, width, key.size(), weights.transposed(), values.from(key.begin), sums,
              started);
      started = true;
    });
    if (!started) {
      std::fill_n(sums.data, count * width, A{0});
    }
    const int64_t slot = (sequence.first_query + query.begin) * problem_.heads + head;
    finish(slot, count);
    for (int64_t q = 0; q < count; ++q) {
      T* output =
          static_cast<T*>(problem_.output) + (slot + q * problem_.heads) * problem_.value_size;
      unpack<T>(1, problem_.value_size, sums.from(q), {output, 0}, row_sum_[q]);
    }
  }

  // From scaled products to weights that are not yet divided by their sum.
  void weigh(const Sequence<T>& sequence, int64_t head, Range query, Range key, Tile<A> tile) {
    if (key.empty()) {
      return;
    }
    for_each_block(key, kKeyBlock, [&](Range part) {
      sequence.score(head, query, part, tile.from(part.begin - key.begin));
    });
    if (problem_.options.silu) {
      ScoreTile<A>{tile, query, key}.map([](V score) { return VectorScore<A>::silu(score); });
    } else {
      exponentiate(key.size(), query.size(), tile);
    }
    if (problem_.options.dropout > 0) {
      drop(sequence, head, query, key, tile);
    }
  }

  void start(A sink) {
    row_max_.fill(std::max(sink, std::numeric_limits<A>::lowest()));
    row_sum_.fill(sink == -kInfinity<T> ? 0 : 1 + 0 * sink);
    if (problem_.options.silu) {
      decay_.fill(1);
    }
  }

  // Turns scores into weights relative to the running maximum, and updates the running sum.
  void exponentiate(int64_t keys, int64_t queries, Tile<A> tile) {
    int64_t q = 0;
    for (; q + kLanes<T> < queries; q += 2 * kLanes<T>) {
      exponentiate_columns<2>(keys, q, tile);
    }
    if (q < queries) {
      exponentiate_columns<1>(keys, q, tile);
    }
  }

  template <int N>
  C10_ALWAYS_INLINE void exponentiate_columns(int64_t keys, int64_t q, Tile<A> tile) {
    std::array<V, N> row_max;
    std::array<V, N> row_sum;
    unroll<N>([&](auto i) { row_max[i] = fetch(&row_max_[q + i * kLanes<T>]); });
    for (int64_t k = 0; k < keys; ++k) {
      unroll<N>([&](auto i) {
        row_max[i] = at::vec::clamp_min(row_max[i], fetch(tile.row(k) + q + i * kLanes<T>));
      });
    }
    unroll<N>([&](auto i) {
      const int64_t lane = q + i * kLanes<T>;
      const V decay = exp_negative(fetch(&row_max_[lane]) - row_max[i]);
      row_sum[i] = fetch(&row_sum_[lane]) * decay;
      store(&decay_[lane], decay);
      store(&row_max_[lane], row_max[i]);
    });
    for (int64_t k = 0; k < keys; ++k) {
      ahead_.cursor.step();
      unroll<N>([&](auto i) C10_ALWAYS_INLINE_ATTRIBUTE {
        A* at = tile.row(k) + q + i * kLanes<T>;
        const V weight = exp_negative(fetch(at) - row_max[i]);
        row_sum[i] = row_sum[i] + weight;
        store(at, weight);
      });
    }
    unroll<N>([&](auto i) { store(&row_sum_[q + i * kLanes<T>], row_sum[i]); });
  }

  void drop(const Sequence<T>& sequence, int64_t head, Range query, Range key, Tile<A> weights) {
    const Tile<A> factors = factors_.tile(std::max(kKeyBlock, key.size()), query.size());
    sequence.dropout_factors(head, query, key, factors);
    for (int64_t i = 0; i < key.size() * weights.row_stride; i += kLanes<T>) {
      store(weights.data + i, fetch(weights.data + i) * fetch(factors.data + i));
    }
  }

  // Writes the logsumexp, and leaves the inverse of each sum in row_sum_.
  void finish(int64_t first_slot, int64_t count) {
    for (int64_t q = 0; q < count; q += kLanes<T>) {
      const V row_sum = fetch(&row_sum_[q]);
      const V blind = row_sum == V(0);
      const V largest = fetch(&row_max_[q]);
      const V log_sum = row_sum.log();
      const V logsumexp = largest + log_sum;
      store(&row_max_[q], V::blendv(logsumexp, V(kInfinity<T>), blind));
      store(&remainder_[q], V::blendv(largest - logsumexp + log_sum, V(0), blind));
      store(&row_sum_[q], V::blendv(row_sum.reciprocal(), V(0), blind));
    }
    for (int64_t q = 0; q < count; ++q) {
      const int64_t slot = first_slot + q * problem_.heads;
      static_cast<A*>(problem_.logsumexp)[slot] = row_max_[q];
      if (problem_.remainder != nullptr) {
        static_cast<A*>(problem_.remainder)[slot] = remainder_[q];
      }
    }
  }

  const Attention& problem_;
  const bool is_plain_;
  Lookahead ahead_;
  ShortAttention short_{ahead_};
  Scratch<A> queries_, keys_, values_, weights_, factors_, sums_;
  alignas(64) std::array<A, kQueryBlock> row_max_{}, row_sum_{}, decay_{}, remainder_{};
};

template <class T>
void forward(const Attention& problem) {
  std::vector<Task> tasks;
  std::vector<int64_t> few;
  TaskQueue queue;
  // With few heads and rows, smaller tasks keep every thread busy.
  const int64_t share = problem.queries.size * problem.heads / (8 * thread_count());
  const int64_t step = std::clamp(round_up(share, kQueryBlock), 4 * kQueryBlock, kTaskQueries);
  for (const int64_t i : longest_first(problem.queries.offsets, problem.batch)) {
    const Sequence<T> sequence(problem, i);
    if (sequence.has_few_queries()) {
      few.push_back(i);
      continue;
    }
    for_each_block({0, sequence.queries}, step, [&](Range query) {
      tasks.push_back({i, query});
      for (int64_t head = 0; head < problem.heads; ++head) {
        queue.add(sequence.cost(query) * (problem.head_size + problem.value_size));
      }
    });
  }
  queue.run([&] {
    Worker<T> worker(problem);
    queue.drain([&](int64_t task) {
      const int64_t next = std::min(task + 1, std::ssize(tasks) * problem.heads - 1);
      worker.look_ahead(tasks[next / problem.heads], next % problem.heads);
      worker.run(tasks[task / problem.heads], task % problem.heads);
    });
  });
  if (!few.empty()) {
    attend_few_queries(problem, few);
  }
}

} // namespace

void attention(const Attention& problem) {
  Types::floating(problem.dtype, [&]<class T>() { forward<T>(problem); });
}

} // namespace jagged::kernels::cpu::CPU_CAPABILITY
