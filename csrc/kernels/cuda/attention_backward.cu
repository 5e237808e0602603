// Attention, backward. Each tile of weights is made again from the saved logsumexp.
//
// One kernel owns queries and gives their gradient. Another owns keys, and gives theirs and the
// values'. That repeats two products, but no sum needs atomics, so every run gives the same bits.
#include "kernels/cuda/attention_tiles.cuh"

#include <utility>

namespace jagged::kernels::cuda {
namespace {

struct Plan {
  Attention problem;
  AttentionGradients gradients;
  Chunks own;
  int64_t heads, sweeps;
  void* bins = nullptr; // see DistanceBins

  constexpr int64_t tasks() const { return own.slots() * sweeps * heads; }
};

template <class F>
struct Memory {
  using T = typename F::T;
  static constexpr int kStreamed = sizeof(T) == 8 ? 16 : sizeof(T) * F::kWidth > 128 ? 32 : 64;

  Operands<T, F::kWidth, kStreamed> scores; // queries and keys
  Operands<T, F::kWidth, kStreamed> values; // the output's gradient, and values
  Bounds bounds[kTileWarps];
  Acc<T> logsumexp[kStreamed], delta[kStreamed];
  // A cell for each score: for the capped score, and then for dS. It is last, as a launch leaves it
  // out unless there is a softcap or relative_bias needs a gradient.
  Acc<T> spare[kOwnRows][kStreamed + 1];
};

// Turns products into weights P, and the weights' gradients dP into those of the scores, dS.
// `of_query(half, column)` gives a cell's logsumexp and delta. `note()` sees dS in dP's place,
// before it goes on to become the gradient of the scaled product. With `saves`, dS is left in
// `spare`.
template <class A, int kStreamed, bool kOwnsKeys, class OfQuery, class Note>
__device__ __forceinline__ void differentiate(ScoreTile<A, kStreamed, kOwnsKeys>& tile,
                                              Fragment<A, kStreamed>& dP, int head,
                                              A (&spare)[kOwnRows][kStreamed + 1], bool saves,
                                              const OfQuery& of_query, const Note& note) {
  using Score = DeviceScore<A>;
  const AttentionOptions& options = tile.sequence.problem.options;
  tile.scale_and_cap(head);
  const auto cell = [&](int half, int column) -> A& {
    return spare[warp() * kFragmentRows + dP.row(half)][column];
  };
  if (options.softcap != 0) {
    tile.values.each([&](int half, int column, A capped) { cell(half, column) = capped; });
  }
  tile.bias_and_hide(head);
  unsigned kept = 0;
  if (options.dropout > 0) {
    kept = tile.kept(head);
    tile.drop(dP, kept);
  }
  if (options.silu) {
    dP.each(
        [&](int, int, A& gradient, A& score) {
          gradient *= Score::silu_derivative(score);
          score = Score::silu(score);
        },
        tile.values);
  } else {
    dP.each(
        [&](int half, int column, A& gradient, A& score) {
          const auto [logsumexp, delta] = of_query(half, column);
          score = quick_exp(score - logsumexp);
          gradient = score * (gradient - delta);
        },
        tile.values);
  }
  if (kOwnsKeys && options.dropout > 0) {
    tile.drop(tile.values, kept);
  }
  note();
  if (options.softcap != 0) {
    const A inverse = quick_inverse(static_cast<A>(options.softcap));
    dP.each([&](int half, int column, A& dS) {
      const A capped = std::exchange(cell(half, column), dS);
      dS *= Score::cap_derivative(capped, inverse);
    });
  } else if (saves) {
    dP.each([&](int half, int column, A dS) { cell(half, column) = dS; });
  }
}

// The sums of dS along each distance, for the gradient of relative_bias. Each block keeps to one
// head and has bins of its own. Distances past either end of the table get a bin for each thread,
// so that no two threads add to one.
template <class A>
struct DistanceBins {
  A* bins;
  int64_t size; // of the table

  static constexpr int64_t count(int64_t table_size) {
    return kTileThreads + table_size + kTileThreads;
  }

  __device__ DistanceBins(const Plan& plan, int64_t block)
      : size(plan.problem.tables.relative_bias.size) {
    bins = static_cast<A*>(plan.bins) + block * count(size);
  }

  // `corner` is the distance in the first cell, and `rows` is how many are real.
  template <int kPitch>
  __device__ void add(const A (&dS)[kOwnRows][kPitch], int rows, int corner) {
    constexpr int kColumns = kPitch - 1;
    static_assert(kOwnRows + kColumns <= kTileThreads);
    const auto thread = static_cast<int>(threadIdx.x);
    const int diagonal = thread - (kOwnRows - 1);
    A sum = 0;
    for (int row = std::max(-diagonal, 0); row < std::min(rows, kColumns - diagonal); ++row) {
      sum += dS[row][row + diagonal];
    }
    const int64_t entry = corner + diagonal + size / 2;
    bins[entry < 0 ? thread : kTileThreads + (entry < size ? entry : size + thread)] += sum;
  }
};

// A warp for each head and entry.
template <class A>
__global__ void __launch_bounds__(kThreads) sum_bins_kernel(Plan plan, int64_t blocks) {
  const HeadTable& gradient = plan.gradients.tables.relative_bias;
  for_each_task<kWarp>(plan.heads * gradient.size, [&](int64_t task) {
    const int64_t head = task / gradient.size;
    const int64_t entry = task % gradient.size;
    const int64_t first = entry == 0 ? 0 : kTileThreads + entry;
    const int64_t last = kTileThreads + entry + (entry + 1 == gradient.size ? kTileThreads : 0);
    A sum = 0;
    for (int64_t block = head + lane() * plan.heads; block < blocks; block += kWarp * plan.heads) {
      for (int64_t bin = first; bin <= last; ++bin) {
        sum += DistanceBins<A>(plan, block).bins[bin];
      }
    }
    sum = merge_lanes(sum, 1, [](A a, A b) { return a + b; });
    if (lane() == 0) {
      gradient.row<A>(head)[entry] = sum;
    }
  });
}

// The dot products of a lane's two rows of `a` and `b`. It leaves `b` in its tile, if that holds
// it.
template <class T, int kWidth>
__device__ __forceinline__ void dot_rows(Acc<T> (&sums)[2], const Matrix<const T, int>& a,
                                         SharedTile<T, kFragmentRows, kWidth>& a_tile,
                                         const Matrix<const T, int>& b,
                                         SharedTile<T, kFragmentRows, kWidth>& b_tile) {
  using A = Acc<T>;
  constexpr int kVector = 16 / sizeof(T);
  for (int feature = 0; feature < a.columns; feature += kWidth) {
    a_tile.template load<kWarp>(a.from(0, feature));
    b_tile.template load<kWarp>(b.from(0, feature));
    wait_for_copies();
    __syncwarp();
    for (int column = lane() % 4 * kVector; column < kWidth; column += 4 * kVector) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int row = Fragment<A, kWidth>::row(half);
        const auto x = reinterpret_cast<const Pack<T, kVector>&>(a_tile.cells[row][column]);
        const auto y = reinterpret_cast<const Pack<T, kVector>&>(b_tile.cells[row][column]);
#pragma unroll
        for (int i = 0; i < kVector; ++i) {
          sums[half] += x[i] * y[i];
        }
      }
    }
    __syncwarp();
  }
#pragma unroll
  for (A& sum : sums) {
    sum = merge_row(sum, [](A x, A y) { return x + y; });
  }
}

template <class A>
struct OfQuery {
  A logsumexp, delta;
};

// Also writes delta, for the kernel below, and the gradients of relative_bias and pair_bias.
template <class F>
__global__ void __launch_bounds__(kTileThreads, 2) attention_query_gradient_kernel(Plan plan) {
  using T = typename F::T;
  using A = Acc<T>;
  constexpr int kStreamed = Memory<F>::kStreamed;
  auto& memory = shared_memory<Memory<F>>();
  const Attention& problem = plan.problem;
  const AttentionGradients& gradients = plan.gradients;
  if (plan.bins != nullptr) {
    const DistanceBins<A> own(plan, blockIdx.x);
    for (int64_t bin = threadIdx.x; bin < own.count(own.size); bin += kTileThreads) {
      own.bins[bin] = 0;
    }
  }

  for (int64_t task = blockIdx.x; task < plan.tasks(); task += gridDim.x) {
    Digits digits{task};
    const auto head = static_cast<int>(digits.take(plan.heads));
    const auto feature = static_cast<int>(digits.take(plan.sweeps)) * F::kWidth;
    const Chunk chunk = plan.own[plan.own.slots() - 1 - digits.rest];
    if (!chunk.exists() || chunk.part.empty()) {
      continue;
    }
    const Sequence sequence(problem, chunk.sequence, memory.bounds);
    const auto first_query = static_cast<int>(chunk.part.begin);
    const int top = first_query + warp() * kFragmentRows;
    const Span seen = sequence.keys_seen_by(first_query, kOwnRows);
    const int key_head = head / static_cast<int>(problem.heads / problem.key_heads);
    const auto queries = [&](int first) {
      return sequence.query_rows<const T>(problem.query, problem.head_size, head, first);
    };
    const auto grads = [&](int first) {
      return sequence.query_rows<const T>(gradients.output, problem.value_size, head, first);
    };
    const auto keys = [&](int first) {
      return sequence.key_rows<const T>(problem.key, problem.head_size, key_head, first);
    };
    const auto values = [&](int first) {
      return sequence.key_rows<const T>(problem.value, problem.value_size, key_head, first);
    };

    if (seen.begin < seen.end) {
      memory.values.request(values(seen.begin));
    }
    A logsumexp[2] = {kInfinity<A>, kInfinity<A>};
    A delta[2] = {};
    if (top < sequence.queries()) {
      const Heads outputs = Heads::contiguous(problem.output, problem.heads, problem.value_size);
      dot_rows(delta, sequence.query_rows<const T>(outputs, problem.value_size, head, top),
               memory.scores.own[warp()], grads(top), memory.values.own[warp()]);
      memory.scores.request_own(queries(top));
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (const int query = top + Fragment<A, 8>::row(half); query < sequence.queries()) {
        const int64_t slot = sequence.slot(query, head);
        logsumexp[half] = static_cast<const A*>(problem.logsumexp)[slot];
        if (gradients.logsumexp != nullptr) {
          delta[half] -= static_cast<const A*>(gradients.logsumexp)[slot];
        }
        if (lane() % 4 == 0 && feature == 0) {
          static_cast<A*>(gradients.delta)[slot] = delta[half];
        }
      }
    }

    Fragment<A, F::kWidth> sums;
    const bool bins = plan.bins != nullptr && feature == 0;
    for (int key = seen.begin; key < seen.end; key += kStreamed) {
      const bool active = bins ? top < sequence.queries()
                               : sequence.keys_seen_by(top, kFragmentRows).meets(key, kStreamed);
      receive();
      memory.scores.request(keys(key));
      Fragment<A, kStreamed> dP;
      memory.values.template dot<F::kPrecision>(dP, grads(top), values(key), active);
      receive();
      if (key + kStreamed < seen.end) {
        memory.values.request(values(key + kStreamed));
      }
      ScoreTile<A, kStreamed, false> tile{sequence, top, key};
      memory.scores.template dot<F::kPrecision>(tile.values, queries(top), keys(key), active);
      const auto note = [&] {
        if (gradients.tables.pair_bias && feature == 0) {
          A* pairs =
              gradients.tables.pair_bias.row<A>(head) +
              (gradients.pair_offsets != nullptr ? gradients.pair_offsets[sequence.bounds.index]
                                                 : sequence.bounds.first_pair);
          dP.write(Matrix<A, int>{pairs, sequence.queries(), sequence.keys(), sequence.keys()}.from(
              top, key));
        }
      };
      if (active) {
        differentiate(
            tile, dP, head, memory.spare, bins,
            [&](int half, int) { return OfQuery<A>{logsumexp[half], delta[half]}; }, note);
      }
      memory.scores.template accumulate<F::kPrecision>(sums, dP, keys(key), feature, active);
      if (bins) {
        __syncthreads();
        DistanceBins<A>(plan, blockIdx.x)
            .add(memory.spare, std::min(sequence.queries() - first_query, +kOwnRows),
                 sequence.distance(first_query, key));
      }
    }

    if (top < sequence.queries()) {
      sums.each([&](int, int, A& sum) { sum *= static_cast<A>(problem.options.scale); });
      const Heads all = Heads::contiguous(gradients.query, problem.heads, problem.head_size);
      memory.scores.write(
          sums, sequence.query_rows<T>(all, problem.head_size, head, top).from(0, feature));
    }
  }
}

// Also writes the gradient of key_bias.
template <class F>
__global__ void __launch_bounds__(kTileThreads, 2) attention_key_gradient_kernel(Plan plan) {
  using T = typename F::T;
  using A = Acc<T>;
  constexpr int kStreamed = Memory<F>::kStreamed;
  auto& memory = shared_memory<Memory<F>>();
  const Attention& problem = plan.problem;
  const AttentionGradients& gradients = plan.gradients;
  const auto group = static_cast<int>(problem.heads / problem.key_heads);
  const auto thread = static_cast<int>(threadIdx.x);

  for (int64_t task = blockIdx.x; task < plan.tasks(); task += gridDim.x) {
    Digits digits{task};
    const auto key_head = static_cast<int>(digits.take(plan.heads));
    const auto feature = static_cast<int>(digits.take(plan.sweeps)) * F::kWidth;
    const Chunk chunk = plan.own[digits.rest];
    if (!chunk.exists() || chunk.part.empty()) {
      continue;
    }
    const Sequence sequence(problem, chunk.sequence, memory.bounds);
    const auto first_key = static_cast<int>(chunk.part.begin);
    const int top = first_key + warp() * kFragmentRows;
    const Span seen = sequence.queries_that_see(first_key, kOwnRows);
    const auto keys = [&](int first) {
      return sequence.key_rows<const T>(problem.key, problem.head_size, key_head, first);
    };
    const auto values = [&](int first) {
      return sequence.key_rows<const T>(problem.value, problem.value_size, key_head, first);
    };

    memory.scores.request_own(keys(top));
    memory.values.request_own(values(top));
    Fragment<A, F::kWidth> key_sums;
    Fragment<A, F::kWidth> value_sums;
    for (int head = key_head * group; head < (key_head + 1) * group && seen.begin < seen.end;
         ++head) {
      const auto queries = [&](int first) {
        return sequence.query_rows<const T>(problem.query, problem.head_size, head, first);
      };
      const auto grads = [&](int first) {
        return sequence.query_rows<const T>(gradients.output, problem.value_size, head, first);
      };
      A bias_sums[2] = {};
      memory.values.request(grads(seen.begin));
      for (int query = seen.begin; query < seen.end; query += kStreamed) {
        const bool active = sequence.queries_that_see(top, kFragmentRows).meets(query, kStreamed);
        receive();
        memory.scores.request(queries(query));
        OfQuery<A> fetched{kInfinity<A>, 0};
        if (thread < kStreamed && query + thread < sequence.queries()) {
          const int64_t slot = sequence.slot(query + thread, head);
          fetched = {static_cast<const A*>(problem.logsumexp)[slot],
                     static_cast<const A*>(gradients.delta)[slot]};
        }
        Fragment<A, kStreamed> dP;
        memory.values.template dot<F::kPrecision>(dP, values(top), grads(query), active);
        if (thread < kStreamed) {
          memory.logsumexp[thread] = fetched.logsumexp;
          memory.delta[thread] = fetched.delta;
        }
        receive();
        ScoreTile<A, kStreamed, true> tile{sequence, top, query};
        memory.scores.template dot<F::kPrecision>(tile.values, keys(top), queries(query), active);
        if (active) {
          differentiate(
              tile, dP, head, memory.spare, false,
              [&](int, int column) {
                return OfQuery<A>{memory.logsumexp[column], memory.delta[column]};
              },
              [&] {
                if (gradients.tables.key_bias) {
                  dP.each([&](int half, int, A dS) { bias_sums[half] += dS; });
                }
              });
        }
        memory.values.template accumulate<F::kPrecision>(value_sums, tile.values, grads(query),
                                                         feature, active);
        __syncthreads();
        if (query + kStreamed < seen.end) {
          memory.values.request(grads(query + kStreamed));
        }
        memory.scores.template accumulate<F::kPrecision>(key_sums, dP, queries(query), feature,
                                                         active);
      }
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        if (gradients.tables.key_bias) {
          const A sum = merge_row(bias_sums[half], [](A a, A b) { return a + b; });
          const int key = top + key_sums.row(half);
          if (key < sequence.keys() && lane() % 4 == 0 && feature == 0) {
            gradients.tables.key_bias.row<A>(head)[sequence.bounds.first_key + key] = sum;
          }
        }
      }
    }

    if (top < sequence.keys()) {
      const auto result = [&](void* all, int64_t size) {
        const Heads heads = Heads::contiguous(all, problem.key_heads, size);
        return sequence.key_rows<T>(heads, size, key_head, top).from(0, feature);
      };
      key_sums.each([&](int, int, A& sum) { sum *= static_cast<A>(problem.options.scale); });
      memory.scores.write(key_sums, result(gradients.key, problem.head_size));
      memory.values.write(value_sums, result(gradients.value, problem.value_size));
    }
  }
}

template <class F>
void run(const Attention& problem, const AttentionGradients& gradients) {
  using A = Acc<typename F::T>;
  const size_t bytes =
      problem.options.softcap != 0 ? sizeof(Memory<F>) : offsetof(Memory<F>, spare);
  Plan by_query{problem, gradients, chunks_of(problem, problem.queries, kOwnRows), problem.heads,
                sweeps_of(problem.head_size, F::kWidth)};
  if (const HeadTable& table = gradients.tables.relative_bias; table && by_query.tasks() > 0) {
    // A multiple of the heads, so that each block keeps to one. Large tables get fewer blocks.
    const int64_t count = DistanceBins<A>::count(table.size);
    const int64_t wanted = std::min(32 * processors(), (int64_t{1} << 23) / count);
    const int64_t blocks =
        std::min(by_query.tasks(), std::max<int64_t>(wanted / problem.heads, 1) * problem.heads);
    const Scratch<A> bins(blocks * count);
    by_query.bins = bins.data();
    launch(attention_query_gradient_kernel<F>, Grid{blocks, kTileThreads, sizeof(Memory<F>)},
           by_query);
    launch(sum_bins_kernel<A>, ceil_div(problem.heads * table.size, kWarps), by_query, blocks);
  } else {
    launch(attention_query_gradient_kernel<F>, grid_for(by_query.tasks(), kTileThreads, bytes),
           by_query);
  }
  const Plan by_key{problem, gradients, chunks_of(problem, problem.keys, kOwnRows),
                    problem.key_heads,
                    sweeps_of(std::max(problem.head_size, problem.value_size), F::kWidth)};
  launch(attention_key_gradient_kernel<F>, grid_for(by_key.tasks(), kTileThreads, bytes), by_key);
}

} // namespace

void attention_backward(const Attention& problem, const AttentionGradients& gradients) {
  with_form(problem, [&]<class F>() { run<F>(problem, gradients); });
}

} // namespace jagged::kernels::cuda
