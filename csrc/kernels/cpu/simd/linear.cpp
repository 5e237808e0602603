// Linear layers: a thread packs a chunk of input rows, and sweeps the weights past it.
#include "kernels/cpu/parallel.h"
#include "kernels/cpu/simd/activations.h"
#include "kernels/cpu/simd/linear_formats.h"
#include "kernels/cpu/simd/quantisation.h"
#include "kernels/cpu/simd/tiles.h"

namespace jagged::kernels::cpu::CPU_CAPABILITY {
namespace {

constexpr int64_t kWidth = Floats::size();
// The block of results that stays in registers: 12 of AVX2's 16, or 24 of AVX-512's 32.
constexpr int kRows = kRegisterBytes == 64 ? 12 : 6;
constexpr int64_t kColumns = 2 * kWidth;
constexpr int64_t kMostRows = 16 * int64_t{kRows}; // of a chunk
constexpr int64_t kStreamed = 512; // words, by which a stream of weights is asked for ahead
constexpr int64_t kChunkBytes = int64_t{256} << 10;

constexpr int weights_in_word(WeightType type) {
  return type == WeightType::Int8 ? 4 : type == WeightType::BFloat16 ? 2 : 1;
}

// Rounds to the nearest even. The result is the upper half of each word.
C10_ALWAYS_INLINE Words to_bfloat16(const Floats& x) {
  const Words bits = as_words(Floats::blendv(x, Floats(NAN), x.isnan()));
  return bits + Words(0x7FFF) + ((bits >> Words(16)) & Words(1));
}

template <WeightType kType, class Read>
C10_ALWAYS_INLINE Words to_words(const Read& read, const Quantisation& quantisation) {
  if constexpr (kType == WeightType::Float32) {
    return as_words(read(0));
  } else if constexpr (kType == WeightType::BFloat16) {
    return ((to_bfloat16(read(0)) >> Words(16)) & Words(0xFFFF)) |
           (to_bfloat16(read(1)) & Words(-65536));
  } else {
    // Adding 1.5 * 2^23 rounds to an integer, and leaves that in the low bits.
    const Floats shift(12582912.0F + quantisation.zero);
    Words word(0);
    unroll<4>([&](auto g) C10_ALWAYS_INLINE_ATTRIBUTE {
      const Words bits = as_words(at::vec::fmadd(read(g), Floats(quantisation.inverse), shift));
      word = word | ((bits & Words(0xFF)) << Words(8 * g));
    });
    return word;
  }
}

// The sums of one block, before the bias.
struct alignas(64) Block {
  std::array<int32_t, kRows * kColumns> words;
};

// Where a block's results go, and what is done to them first.
struct Target {
  const Projection& projection;
  Activation activation;
  const float* other; // shaped as the results, or null
  bool multiplies;    // by `other`, which is otherwise added
  int64_t row, rows, column;
};

// Turns sums of products of bytes into floats. The outliers' rows count from `first`.
void dequantise(Block& block, const Target& target, const Quantisation* quantisations,
                std::span<const Outlier> outliers, int64_t first) {
  const int64_t columns = target.projection.columns;
  for (int64_t n = 0; n < kColumns && target.column + n < columns; n += kWidth) {
    const int64_t column = target.column + n;
    const int64_t count = std::min(kWidth, columns - column);
    const Floats scale = fetch(target.projection.scales + column, count);
    const Floats total = fetch(target.projection.scales + columns + column, count);
    int32_t* const sums = &block.words[n];
#pragma GCC unroll 2
    for (int64_t r = 0, rows = target.rows; r < rows; ++r) {
      const Quantisation q = quantisations[r];
      const Floats sum =
          at::vec::convert_to_fp_of_same_size<float>(Words::loadu(sums + r * kColumns));
      as_words(at::vec::fmadd(Floats(-q.zero), total, sum) * (scale * Floats(q.scale)))
          .store(sums + r * kColumns);
    }
    for (const Outlier& outlier : outliers) {
      int32_t* const sum = sums + (outlier.row - first) * kColumns;
      __builtin_prefetch(outlier.weights + column + kPanelPair);
      as_words(at::vec::fmadd(Floats(outlier.value), fetch(outlier.weights + column),
                              as_floats(Words::loadu(sum))))
          .store(sum);
    }
  }
}

template <Activation kKind, bool kPartial>
void finish_as(const Block& block, const Target& target) {
  const Projection& projection = target.projection;
  const int64_t stride = projection.columns;
  const float* const other = target.other;
  const bool multiplies = target.multiplies;
  for (int64_t n = 0; n < kColumns && target.column + n < stride; n += kWidth) {
    const int64_t column = target.column + n;
    const int64_t count = kPartial ? std::min(kWidth, stride - column) : kWidth;
    const Floats bias = projection.bias ? fetch(projection.bias + column, count) : Floats(0);
    float* const out = projection.out;
    int64_t at = target.row * stride + column;
#pragma GCC unroll 2
    for (int64_t r = 0, rows = target.rows; r < rows; ++r, at += stride) {
      Floats y = activate<kKind>(as_floats(Words::loadu(&block.words[r * kColumns + n])) + bias);
      if (other != nullptr) {
        y = multiplies ? y * fetch(other + at, count) : y + fetch(other + at, count);
      }
      store(out + at, y, count);
    }
  }
}

void finish(const Block& block, const Target& target) {
  const bool is_partial = target.column + kColumns > target.projection.columns;
  unroll<5>([&](auto i) {
    if (constexpr auto kKind = static_cast<Activation>(i()); kKind == target.activation) {
      (is_partial ? finish_as<kKind, true> : finish_as<kKind, false>)(block, target);
    }
  });
}

// The weights that the next block of columns will need, asked for a few cache lines at a time.
struct Lookahead {
  const int32_t* next;
  int64_t pairs;  // of cache lines, for each group of words
  int64_t stride; // from one pair to the next
};

// Inputs are packed in groups of 16 words, as [group][step][row][word].
template <class Format, int R>
void multiply(const int32_t* inputs, const int32_t* weights, int64_t groups, Lookahead ahead,
              Block& block) {
  const int64_t second = kWidth == kPanel ? groups * kPanel * kPanel : kWidth;
  std::array<Words, size_t{2} * R> sums;
  unroll<2 * R>([&](auto i) C10_ALWAYS_INLINE_ATTRIBUTE { sums[i] = Words(0); });
  for (int64_t group = 0; group < groups; ++group, inputs += Format::kSteps * kRows * kPanel) {
    for (int64_t pair = 0; pair < ahead.pairs; ++pair, ahead.next += ahead.stride) {
      __builtin_prefetch(ahead.next, 0, 2);
      __builtin_prefetch(ahead.next + kPanel, 0, 2);
    }
#pragma GCC unroll 2
    for (int64_t word = 0; word < kPanel; ++word, weights += kPanel) {
      if constexpr (R < kRows / 2) { // So few rows wait for the memory.
        __builtin_prefetch(weights + kStreamed, 0, 3);
        __builtin_prefetch(weights + (kWidth == kPanel ? second : 0) + kStreamed, 0, 3);
      }
      unroll<Format::kSteps>([&](auto step) C10_ALWAYS_INLINE_ATTRIBUTE {
        const Words left = Format::weight_part(Words::loadu(weights), step);
        const Words right = Format::weight_part(Words::loadu(weights + second), step);
        unroll<R>([&](auto r) C10_ALWAYS_INLINE_ATTRIBUTE {
          const Words input(inputs[(step * kRows + r) * kPanel + word]);
          sums[2 * r] = Format::add(sums[2 * r], input, left);
          sums[2 * r + 1] = Format::add(sums[2 * r + 1], input, right);
        });
      });
    }
  }
  unroll<2 * R>([&](auto i)
                    C10_ALWAYS_INLINE_ATTRIBUTE { sums[i].store(&block.words[i * kWidth]); });
}

// Packs the pair of panels that begins at this column, from weights that are not packed.
void pack_panels(const Projection& projection, int64_t first, int64_t depth, float* packed) {
  const int64_t size = round_up(depth, kPanel) * kPanel;
  const Tile<const float> source{static_cast<const float*>(projection.weights),
                                 projection.depth_stride, projection.column_stride};
  for (int64_t column = first; column < first + kPanelPair; column += kPanel, packed += size) {
    const int64_t count = std::min(kPanel, projection.columns - column);
    std::fill(packed + (count == kPanel ? depth * kPanel : 0), packed + size, 0.0F);
    if (count > 0) {
      pack<float>(depth, count, source.from(0, column), {packed, kPanel}, 1);
    }
  }
}

template <class Format>
class Worker {
  static constexpr bool kRounds = std::is_same_v<Format, RoundedFloat32>;
  static constexpr int kInWord = weights_in_word(Format::kType);
  static constexpr bool kInt8 = Format::kType == WeightType::Int8;
  static constexpr int64_t kGroupWords = Format::kSteps * kRows * kPanel;

 public:
  explicit Worker(const Linear& problem)
      : problem_(problem),
        groups_(kRounds ? round_up(ceil_div(problem.depth, kPanel), 2)
                        : ceil_div(problem.depth, kInWord * kPanel)) {}

  // As many rows as leave room in the cache for the weights.
  int64_t most_rows() const {
    const int64_t blocks = kChunkBytes / std::max<int64_t>(4 * groups_ * kGroupWords, 1);
    return std::clamp(blocks * kRows, kMostRows / 4, kMostRows);
  }

  // Of the threads that share these rows, one `keeps` their norm.
  void load(Range rows, bool keeps) {
    rows_ = rows;
    inputs_ = scratch_.tile(ceil_div(rows.size(), int64_t{kRows}), groups_ * kGroupWords);
    outliers_.clear();
    outliers_of_ = nullptr;
    const int64_t depth = problem_.depth;
    const RowNorm* const norm = problem_.norm;
    float* const spare = kInt8 || norm != nullptr ? row_.tile(1, depth).data : nullptr;
    for (int64_t r = 0; r < rows.size(); ++r) {
      const float* row = problem_.x + (rows.begin + r) * problem_.row_stride;
      if (norm != nullptr) {
        float* const out =
            keeps && norm->out != nullptr ? norm->out + (rows.begin + r) * depth : spare;
        normalise_row(depth, row, *norm, out);
        row = out;
      }
      if constexpr (kInt8) {
        RowExtent extent = RowExtent::of(row, depth);
        if (extent.has_outliers(depth)) {
          extent = take_outliers(row, depth, extent, r, spare, outliers_);
          row = spare;
        }
        quantisations_[r] = Quantisation::of(extent, Format::kLevels);
      }
      // A block's spare rows repeat the last one, and their results are dropped.
      for (int64_t i = r; i == r || (r + 1 == rows.size() && i < rows_computed(r + 1)); ++i) {
        pack_row(row, inputs_.row(i / kRows) + i % kRows * kPanel, quantisations_[r]);
      }
    }
  }

  // One pair of panels.
  void run(const Projection& projection, int64_t first) {
    if (std::exchange(outliers_of_, &projection) != &projection) {
      for (Outlier& outlier : outliers_) {
        outlier.weights = projection.exact->of_input(outlier.input);
      }
    }
    const int64_t pair_words = groups_ * kPanel * kPanelPair / (kRounds ? 2 : 1); // as stored
    const auto* stored = static_cast<const int32_t*>(projection.weights);
    const int64_t blocks = ceil_div(rows_.size(), int64_t{kRows}) * (kPanelPair / kColumns);
    const bool is_packed = projection.column_stride == 0;
    const int32_t* weights =
        is_packed ? stored + first / kPanelPair * pair_words : pack_pair(projection, first);
    Lookahead ahead{
        is_packed ? weights + pair_words : stored + (first + kPanelPair) * projection.column_stride,
        first + kPanelPair >= projection.columns || (is_packed && blocks == 1)
            ? 0
            : ceil_div(kPanel, blocks),
        projection.column_stride == 1 ? projection.depth_stride : kPanelPair};
    weights = kRounds ? widened(weights) : weights;
    for (int64_t n = 0; n < kPanelPair && first + n < projection.columns; n += kColumns) {
      sweep(projection, first + n, weights + n / kPanel * groups_ * kPanel * kPanel + n % kPanel,
            ahead);
    }
  }

 private:
  static int64_t rows_computed(int64_t rows) {
    return rows % kRows == 1 ? rows : round_up(rows, kRows / 3);
  }

  const int32_t* pack_pair(const Projection& projection, int64_t first) {
    const int64_t depth = problem_.depth;
    const Tile<float> panels = weights_.tile(2, groups_ * kPanel * kPanel);
    pack_panels(projection, first, depth, panels.data);
    return reinterpret_cast<const int32_t*>(panels.data);
  }

  // A pair of bfloat16 panels as float32 ones.
  const int32_t* widened(const int32_t* pair) {
    constexpr int64_t kGroup = kPanel * kPanel;
    float* const wide = weights_.tile(2, groups_ * kGroup).data;
    for (int64_t i = 0; i < groups_ * kGroup; i += kWidth) {
      unroll<2>([&](auto step) C10_ALWAYS_INLINE_ATTRIBUTE {
        as_floats(WidenedBFloat16::weight_part(Words::loadu(pair + i), step))
            .store(wide + i + (i / kGroup + step) * kGroup);
      });
    }
    return reinterpret_cast<const int32_t*>(wide);
  }

  void sweep(const Projection& projection, int64_t column, const int32_t* weights,
             Lookahead& ahead) {
    const bool is_factor = problem_.is_gated && &projection != problem_.projections.data();
    auto outliers = outliers_.cbegin();
    for (int64_t b = 0; b * kRows < rows_.size();
         ++b, ahead.next += ahead.pairs * groups_ * ahead.stride) {
      const int64_t row = rows_.begin + b * kRows;
      const int64_t rows = std::min<int64_t>(kRows, rows_.end - row);
      for (int64_t r = 0; r < rows; ++r) {
        request((row + r) * projection.columns + column, projection.out);
      }
      unroll<4>([&](auto i) {
        if (constexpr int kCount = std::max(i * kRows / 3, 1); rows_computed(rows) == kCount) {
          multiply<Format, kCount>(inputs_.row(b), weights, groups_, ahead, block_);
        }
      });
      const Target target{projection,
                          is_factor ? Activation::None : problem_.activation,
                          is_factor ? projection.out : problem_.residual,
                          is_factor,
                          row,
                          rows,
                          column};
      if constexpr (kInt8) {
        const auto first = outliers;
        outliers = std::find_if(first, outliers_.cend(),
                                [&](const Outlier& x) { return x.row >= (b + 1) * kRows; });
        dequantise(block_, target, &quantisations_[b * kRows], {first, outliers}, b * kRows);
      }
      finish(block_, target);
    }
  }

  C10_ALWAYS_INLINE void request(int64_t at, const float* out) const {
    for (int64_t n = 0; n < kColumns; n += kPanel) {
      __builtin_prefetch(out + at + n, 1, 3);
      if (problem_.residual != nullptr) {
        __builtin_prefetch(problem_.residual + at + n, 0, 3);
      }
    }
  }

  void pack_row(const float* row, int32_t* target, Quantisation quantisation) const {
    const int64_t depth = problem_.depth;
    const auto pack_group = [&](int64_t group, auto is_whole) C10_ALWAYS_INLINE_ATTRIBUTE {
      for (int64_t lane = 0; lane < kPanel; lane += kWidth) {
        const auto read = [&](int g) C10_ALWAYS_INLINE_ATTRIBUTE {
          const int64_t k = (group * kInWord + g) * kPanel + lane;
          return is_whole    ? fetch(row + k)
                 : k < depth ? fetch(row + k, std::min(kWidth, depth - k))
                             : Floats(0);
        };
        const Words words = kRounds ? to_bfloat16(read(0)) & Words(-65536)
                                    : to_words<Format::kType>(read, quantisation);
        unroll<Format::kSteps>([&](auto step) C10_ALWAYS_INLINE_ATTRIBUTE {
          Format::input_part(words, step)
              .store(target + group * kGroupWords + step * kRows * kPanel + lane);
        });
      }
    };
    const int64_t whole = depth / (kInWord * kPanel);
    for (int64_t group = 0; group < whole; ++group) {
      pack_group(group, std::true_type{});
    }
    for (int64_t group = whole; group < groups_; ++group) {
      pack_group(group, std::false_type{});
    }
  }

  const Linear& problem_;
  const int64_t groups_;
  Range rows_{};
  Scratch<int32_t> scratch_;
  Scratch<float> weights_, row_;
  Tile<int32_t> inputs_{};
  std::array<Quantisation, kMostRows> quantisations_{};
  std::vector<Outlier> outliers_;
  const Projection* outliers_of_ = nullptr; // whose weights they point to
  Block block_;
};

template <class Format>
void run(const Linear& problem) {
  int64_t strips = 0; // pairs of panels, of all the projections
  for (const Projection& projection : problem.projections.subspan(problem.is_gated ? 1 : 0)) {
    strips += ceil_div(projection.columns, kPanelPair);
  }
  const int64_t blocks = ceil_div(problem.rows, int64_t{kRows});
  int64_t chunks = ceil_div(problem.rows, Worker<Format>(problem).most_rows());
  // Threads that share a chunk each pack all of it, which is cheap only beside few rows.
  chunks = chunks >= thread_count() ? std::min(round_up(chunks, thread_count()), blocks) : chunks;
  const auto first_row = [&](int64_t chunk) {
    return std::min(chunk * blocks / chunks * kRows, problem.rows);
  };
  const int64_t cost = std::min(problem.rows + kRows, kMostRows) * kPanelPair * (problem.depth + 1);
  SharedRange tasks(chunks * strips, (int64_t{1} << 18) / cost);
  tasks.run([&](int64_t thread) {
    Worker<Format> worker(problem);
    int64_t loaded = -1;
    tasks.drain(thread, [&](int64_t task) {
      int64_t strip = task % strips;
      if (const int64_t chunk = task / strips;
          std::exchange(loaded, chunk) != chunk || strip == 0) {
        worker.load({first_row(chunk), first_row(chunk + 1)}, strip == 0);
      }
      const Projection* projection = problem.projections.data();
      for (; strip * kPanelPair >= projection->columns; ++projection) {
        strip -= ceil_div(projection->columns, kPanelPair);
      }
      worker.run(*projection, strip * kPanelPair);
      if (problem.is_gated) {
        worker.run(projection[1], strip * kPanelPair);
      }
    });
  });
}

// Each chunk of rows would pack the weights again, so beyond a few they are packed first.
void run_floats(Linear problem) {
  const Projection& given = problem.projections[0];
  if (given.column_stride == 0 || problem.rows <= 2 * Worker<Float32>(problem).most_rows()) {
    return run<Float32>(problem);
  }
  Scratch<float> scratch;
  const int64_t pairs = ceil_div(given.columns, kPanelPair);
  const Tile<float> packed = scratch.tile(pairs, round_up(problem.depth, kPanel) * kPanelPair);
  parallel_for(pairs, kGrain / packed.row_stride, [&](int64_t begin, int64_t end) {
    for (int64_t pair = begin; pair < end; ++pair) {
      pack_panels(given, pair * kPanelPair, problem.depth, packed.row(pair));
    }
  });
  const Projection projection{given.columns, packed.data, nullptr, given.bias, given.out};
  problem.projections = std::span(&projection, 1);
  run<Float32>(problem);
}

void linear(const Linear& problem) {
#ifdef CPU_CAPABILITY_AVX512
  if (problem.uses_dot_products) {
    if (problem.type == WeightType::Int8 && DotInt8::is_available()) {
      return run<DotInt8>(problem);
    }
    if (problem.type == WeightType::BFloat16 && DotBFloat16::is_available()) {
      return run<DotBFloat16>(problem);
    }
  }
#endif
  switch (problem.type) {
    case WeightType::Float32:
      return run_floats(problem);
    case WeightType::BFloat16:
      return problem.rows > kRows ? run<RoundedFloat32>(problem) : run<WidenedBFloat16>(problem);
    case WeightType::Int8:
      return run<PlainInt8>(problem);
  }
}

} // namespace

extern constinit const LinearKernels kLinearKernels{linear, row_norm, rotary};

} // namespace jagged::kernels::cpu::CPU_CAPABILITY
