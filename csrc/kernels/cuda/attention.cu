// Attention for the calls that ATen's kernels cannot take: any dtype, head size, mask or window.
//
// A warp has one row and head. Each lane scores one row of the other side, and then the lanes turn
// to lie along the features and add those 32 rows up. No scores are stored.
#include "kernels/cuda/chunks.cuh"
#include "kernels/dropout.h"

#include <cmath>
#include <limits>

namespace jagged::kernels::cuda {
namespace {

// Wider heads take several sweeps.
constexpr int kEach = 4;
constexpr int64_t kSweep = int64_t{kEach} * kWarp;

template <class T>
__device__ const T* row_of(const Heads& all, int64_t row, int64_t head) {
  return static_cast<const T*>(all.data) + row * all.row_stride + head * all.head_stride;
}

template <class T>
__device__ Acc<T> dot(const T* a, const T* b, int64_t size) {
  Acc<T> sum = 0;
#pragma unroll 4
  for (int64_t i = 0; i < size; ++i) {
    sum += static_cast<Acc<T>>(a[i]) * static_cast<Acc<T>>(b[i]);
  }
  return sum;
}

// A weighted sum of rows, over the features of one sweep.
template <class T>
struct Sums {
  using A = Acc<T>;
  Range features;
  A values[kEach] = {};

  template <class Body>
  __device__ __forceinline__ void each(const Body& body) {
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      if (const int64_t feature = features.begin + (i * kWarp + lane()); feature < features.end) {
        body(values[i], feature);
      }
    }
  }

  // Lane i has the weight of row rows.begin + i.
  __device__ void add(A weight, const Heads& all, Range rows, int64_t head) {
    for (int i = 0; i < kWarp && i < rows.size(); ++i) {
      const A factor = shuffle(weight, i);
      const T* row = row_of<T>(all, rows.begin + i, head);
      each([&](A& sum, int64_t feature) { sum += factor * static_cast<A>(row[feature]); });
    }
  }

  __device__ void write(void* all, int64_t slot, A scale) {
    T* row = static_cast<T*>(all) + slot * features.end;
    each([&](A& sum, int64_t feature) { row[feature] = static_cast<T>(sum * scale); });
  }
};

// One sequence. Its queries and keys go by their rows in the whole batch.
template <class T>
class Sequence {
  using A = Acc<T>;

 public:
  __device__ Sequence(const Attention& problem, int64_t index)
      : problem_(problem),
        queries_(rows_of(problem.query_offsets, problem.query_rows, index)),
        keys_(rows_of(problem.key_offsets, problem.key_rows, index)),
        diagonal_(problem.align_end ? keys_.end - queries_.end : keys_.begin - queries_.begin),
        first_pair_(problem.pair_offsets != nullptr ? problem.pair_offsets[index] : 0) {
    if (problem.pair_offsets != nullptr &&
        (first_pair_ < 0 || first_pair_ > problem.cells - queries_.size() * keys_.size())) {
      queries_ = keys_ = {0, 0};
    }
  }

  __device__ Range keys_seen_by(int64_t query) const {
    return {std::max(keys_.begin, query + diagonal_ - problem_.left),
            std::min(keys_.end, query + diagonal_ + problem_.right + 1)};
  }
  __device__ Range queries_that_see(int64_t key) const {
    return {std::max(queries_.begin, key - diagonal_ - problem_.right),
            std::min(queries_.end, key - diagonal_ + problem_.left + 1)};
  }
  __device__ int64_t key_head(int64_t head) const {
    return head / (problem_.heads / problem_.key_heads);
  }

  __device__ A score(int64_t query, int64_t key, int64_t head) const {
    const A product = dot(row_of<T>(problem_.query, query, head),
                          row_of<T>(problem_.key, key, key_head(head)), problem_.head_size) *
                      static_cast<A>(problem_.scale);
    if (problem_.bias == nullptr) {
      return product;
    }
    const int64_t at =
        problem_.pair_offsets == nullptr
            ? key
            : first_pair_ + (query - queries_.begin) * keys_.size() + key - keys_.begin;
    return product + static_cast<const A*>(problem_.bias)[head * problem_.bias_head_stride + at];
  }

  __device__ A dropout_factor(int64_t query, int64_t key, int64_t head) const {
    if (problem_.dropout == 0) {
      return 1;
    }
    const Dropout<A> dropout(problem_);
    return dropout.factor(dropout.query_hash(query, head), dropout.key_hash(key, head));
  }

  // A weight after dropout, and the gradient of its score.
  struct Slope {
    A weight, slope;
  };
  __device__ Slope differentiate(int64_t query, int64_t key, int64_t head, const Heads& grad,
                                 A overlap) const {
    const A weight =
        std::exp(score(query, key, head) -
                 static_cast<const A*>(problem_.logsumexp)[query * problem_.heads + head]);
    const A factor = dropout_factor(query, key, head);
    const A pull = dot(row_of<T>(grad, query, head), row_of<T>(problem_.value, key, key_head(head)),
                       problem_.value_size);
    return {weight * factor, weight * (pull * factor - overlap)};
  }

 private:
  const Attention& problem_;
  Range queries_, keys_;
  int64_t diagonal_, first_pair_;
};

// Calls body(sequence, row, head) with a warp for each row and head.
template <class T, class Body>
__device__ __forceinline__ void for_each_row(const Attention& problem, const Chunks& rows,
                                             int64_t heads, const Body& body) {
  for_each_task<kWarp>(rows.slots() * heads, [&](int64_t task) {
    // The warps of a block take one head, and so read the same rows of the other side.
    const Chunk chunk = rows[task % rows.slots()];
    if (chunk.exists() && !chunk.part.empty()) {
      body(Sequence<T>(problem, chunk.sequence), chunk.whole.begin + chunk.part.begin,
           task / rows.slots());
    }
  });
}

template <class T>
__global__ void __launch_bounds__(kThreads, 2) forward_kernel(Attention problem, Chunks rows) {
  using A = Acc<T>;
  constexpr A kInfinity = std::numeric_limits<A>::infinity();
  for_each_row<T>(
      problem, rows, problem.heads, [&](const Sequence<T>& sequence, int64_t query, int64_t head) {
        const Range keys = sequence.keys_seen_by(query);
        const int64_t slot = query * problem.heads + head;
        for (int64_t feature = 0; feature == 0 || feature < problem.value_size; feature += kSweep) {
          Sums<T> sums{{feature, problem.value_size}};
          A peak = std::numeric_limits<A>::lowest();
          A total = 0;
          for (int64_t first = keys.begin; first < keys.end; first += kWarp) {
            const int64_t key = first + lane();
            const A score = key < keys.end ? sequence.score(query, key, head) : -kInfinity;
            const A before = peak;
            peak = merge_lanes(std::fmax(peak, score), 1, [](A a, A b) { return std::fmax(a, b); });
            const A decay = std::exp(before - peak);
            const A weight = std::exp(score - peak);
            total = total * decay + weight;
            sums.each([&](A& sum, int64_t) { sum *= decay; });
            sums.add(weight * sequence.dropout_factor(query, key, head), problem.value,
                     {first, keys.end}, sequence.key_head(head));
          }
          // A query that sees no key gives zeros, and a logsumexp that makes its gradients zero.
          total = merge_lanes(total, 1, [](A a, A b) { return a + b; });
          sums.write(problem.output, slot, total == 0 ? 0 : 1 / total);
          if (lane() == 0) {
            static_cast<A*>(problem.logsumexp)[slot] =
                total == 0 ? kInfinity : peak + std::log(total);
          }
        }
      });
}

// Also writes the dot product of each output with its gradient, for the kernel below.
template <class T>
__global__ void __launch_bounds__(kThreads, 2)
    query_gradient_kernel(Attention problem, AttentionGradients gradients, Chunks rows,
                          Acc<T>* overlaps) {
  using A = Acc<T>;
  for_each_row<T>(
      problem, rows, problem.heads, [&](const Sequence<T>& sequence, int64_t query, int64_t head) {
        const Range keys = sequence.keys_seen_by(query);
        const int64_t slot = query * problem.heads + head;
        const A overlap = dot(static_cast<const T*>(problem.output) + slot * problem.value_size,
                              row_of<T>(gradients.output, query, head), problem.value_size);
        if (lane() == 0) {
          overlaps[slot] = overlap;
        }
        for (int64_t feature = 0; feature < problem.head_size; feature += kSweep) {
          Sums<T> sums{{feature, problem.head_size}};
          for (int64_t first = keys.begin; first < keys.end; first += kWarp) {
            const int64_t key = first + lane();
            const A slope =
                key < keys.end
                    ? sequence.differentiate(query, key, head, gradients.output, overlap).slope
                    : 0;
            sums.add(slope, problem.key, {first, keys.end}, sequence.key_head(head));
          }
          sums.write(gradients.query, slot, static_cast<A>(problem.scale));
        }
      });
}

template <class T>
__global__ void __launch_bounds__(kThreads, 2)
    key_gradient_kernel(Attention problem, AttentionGradients gradients, Chunks rows,
                        const Acc<T>* overlaps) {
  const int64_t group = problem.heads / problem.key_heads;
  const int64_t widest = std::max(problem.head_size, problem.value_size);
  for_each_row<T>(problem, rows, problem.key_heads,
                  [&](const Sequence<T>& sequence, int64_t key, int64_t key_head) {
                    const Range queries = sequence.queries_that_see(key);
                    for (int64_t feature = 0; feature < widest; feature += kSweep) {
                      Sums<T> key_sums{{feature, problem.head_size}};
                      Sums<T> value_sums{{feature, problem.value_size}};
                      for (int64_t head = key_head * group; head < (key_head + 1) * group; ++head) {
                        for (int64_t first = queries.begin; first < queries.end; first += kWarp) {
                          typename Sequence<T>::Slope pair{};
                          if (const int64_t query = first + lane(); query < queries.end) {
                            pair = sequence.differentiate(query, key, head, gradients.output,
                                                          overlaps[query * problem.heads + head]);
                          }
                          key_sums.add(pair.slope, problem.query, {first, queries.end}, head);
                          value_sums.add(pair.weight, gradients.output, {first, queries.end}, head);
                        }
                      }
                      const int64_t slot = key * problem.key_heads + key_head;
                      key_sums.write(gradients.key, slot, static_cast<Acc<T>>(problem.scale));
                      value_sums.write(gradients.value, slot, 1);
                    }
                  });
}

Chunks single_rows(const Attention& problem, const int64_t* offsets, int64_t total) {
  return {{offsets, problem.batch, 1, problem.dtype, total, total}, 1};
}

} // namespace

void attention(const Attention& problem) {
  const Chunks queries = single_rows(problem, problem.query_offsets, problem.query_rows);
  Types::floating(problem.dtype, [&]<class T>() {
    launch(forward_kernel<T>, ceil_div(queries.slots() * problem.heads, kWarps), problem, queries);
  });
}

void attention_backward(const Attention& problem, const AttentionGradients& gradients) {
  const Chunks queries = single_rows(problem, problem.query_offsets, problem.query_rows);
  const Chunks keys = single_rows(problem, problem.key_offsets, problem.key_rows);
  Types::floating(problem.dtype, [&]<class T>() {
    const Scratch<Acc<T>> overlaps(problem.query_rows * problem.heads);
    launch(query_gradient_kernel<T>, ceil_div(queries.slots() * problem.heads, kWarps), problem,
           gradients, queries, overlaps.data());
    launch(key_gradient_kernel<T>, ceil_div(keys.slots() * problem.key_heads, kWarps), problem,
           gradients, keys, overlaps.data());
  });
}

} // namespace jagged::kernels::cuda
