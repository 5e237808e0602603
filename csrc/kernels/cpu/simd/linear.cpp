// Linear layers: a thread packs a chunk of input rows, and sweeps the weights past it.
#include "kernels/cpu/parallel.h"
#include "kernels/cpu/simd/linear_epilogue.h"
#include "kernels/cpu/simd/tiles.h"

namespace jagged::kernels::cpu::CPU_CAPABILITY {
namespace {

constexpr int64_t kMostRows = 16 * int64_t{kRows}; // of a chunk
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
  static constexpr int kInWord = weights_in_word(Format::kType);
  static constexpr bool kInt8 = Format::kType == WeightType::Int8;
  static constexpr int64_t kGroupWords = Format::kSteps * kRows * kPanel; // of inputs

 public:
  explicit Worker(const Linear& problem)
      : problem_(problem), groups_(ceil_div(problem.depth, kInWord * kPanel)) {}

  // As many rows as leave room in the cache for the weights.
  int64_t most_rows() const {
    const int64_t blocks = kChunkBytes / std::max<int64_t>(4 * groups_ * kGroupWords, 1);
    return std::clamp(blocks * kRows, kMostRows / 4, kMostRows);
  }

  // Of the threads that share these rows, one `keeps` their norm.
  void load(Range rows, bool keeps) {
    rows_ = rows;
    blocks_ = ceil_div(rows.size(), int64_t{kRows});
    // Blocks are of about one size, since a very small one would wait for its own sums.
    for (int64_t b = 0; b <= blocks_; ++b) {
      starts_[b] = b * rows.size() / blocks_;
    }
    inputs_ = scratch_.tile(blocks_, groups_ * kGroupWords);
    outliers_.clear();
    outliers_of_ = nullptr;
    const int64_t depth = problem_.depth;
    const RowNorm* const norm = problem_.norm;
    float* const spare = kInt8 || norm != nullptr ? row_.tile(1, depth).data : nullptr;
    for (int64_t r = 0, b = 0; r < rows.size(); b += static_cast<int64_t>(++r == starts_[b + 1])) {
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
        quantisations_[r] = Quantisation::of(extent, Format::kLeast, Format::kLevels);
      }
      pack_row(row, inputs_.row(b) + (r - starts_[b]) * kPanel, quantisations_[r]);
    }
  }

  // One pair of panels.
  void run(const Projection& projection, int64_t first) {
    if (std::exchange(outliers_of_, &projection) != &projection) {
      for (Outlier& outlier : outliers_) {
        outlier.weights = projection.exact->of_input(outlier.input);
      }
    }
    const bool is_halved = std::is_same_v<Format, Float32> && projection.is_halved;
    const int64_t stored_groups = is_halved ? ceil_div(groups_, int64_t{2}) : groups_;
    const int64_t pair_words = 2 * stored_groups * kGroup;
    const auto* stored = static_cast<const int32_t*>(projection.weights);
    const int64_t blocks = blocks_ * (kPanelPair / kColumns);
    const bool is_packed = projection.column_stride == 0;
    const int32_t* weights =
        is_packed ? stored + first / kPanelPair * pair_words : pack_pair(projection, first);
    Lookahead ahead{
        is_packed ? weights + pair_words : stored + (first + kPanelPair) * projection.column_stride,
        first + kPanelPair >= projection.columns || (is_packed && blocks == 1)
            ? 0
            : ceil_div(is_halved ? kPanel / 2 : kPanel, blocks * Format::kSteps),
        projection.column_stride == 1 ? projection.depth_stride : kPanelPair};
    for (int64_t n = 0; n < kPanelPair && first + n < projection.columns; n += kColumns) {
      const Columns columns(weights + n / kPanel * stored_groups * kGroup + n % kPanel,
                            stored_groups);
      sweep(projection, first + n, columns, is_halved, ahead);
    }
  }

 private:
  const int32_t* pack_pair(const Projection& projection, int64_t first) {
    const Tile<float> panels = weights_.tile(2, groups_ * kGroup);
    pack_panels(projection, first, problem_.depth, panels.data);
    return reinterpret_cast<const int32_t*>(panels.data);
  }

  template <class Own>
  static auto multiplier(int64_t rows) {
    static constexpr auto kAll = []<int... R>(std::integer_sequence<int, R...>) {
      if constexpr (SumsInRuns<Own>) {
        return std::array{&multiply_in_runs<Own, R + 1>...};
      } else {
        return std::array{&multiply<Own, R + 1>...};
      }
    }(std::make_integer_sequence<int, kRows>{});
    return kAll[rows - 1];
  }

  void sweep(const Projection& projection, int64_t column, Columns weights, bool is_halved,
             Lookahead& ahead) {
    const bool is_factor = problem_.is_gated && &projection != problem_.projections.data();
    const int64_t groups = groups_ * Format::kSteps;
    auto outliers = outliers_.cbegin();
    for (int64_t b = 0; b < blocks_; ++b, ahead.next += ahead.pairs * groups * ahead.stride) {
      const int64_t row = rows_.begin + starts_[b];
      const int64_t rows = starts_[b + 1] - starts_[b];
      for (int64_t r = 0; r < rows; ++r) {
        request((row + r) * projection.columns + column, projection.out);
      }
      const auto first = outliers;
      for (; kInt8 && outliers != outliers_.cend() && outliers->row < starts_[b + 1]; ++outliers) {
        for (int64_t n = 0; n < kColumns; n += kPanel) {
          __builtin_prefetch(outliers->weights + column + n);
        }
      }
      (is_halved ? multiplier<HalvedWeights>(rows) : multiplier<Format>(rows))(
          inputs_.row(b), weights, groups, ahead, block_);
      const Target target{projection,
                          is_factor ? Activation::None : problem_.activation,
                          problem_.slopes,
                          is_factor ? projection.out : problem_.residual,
                          is_factor || problem_.multiplies,
                          row,
                          rows,
                          column};
      if constexpr (kInt8) {
        dequantise(block_, target, &quantisations_[starts_[b]], {first, outliers}, starts_[b]);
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
      if (problem_.slopes != nullptr) {
        __builtin_prefetch(problem_.slopes + at + n, 1, 3);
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
        const Words words = to_words<Format::kType>(read, quantisation);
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
  int64_t blocks_ = 0;
  std::array<int64_t, kMostRows / kRows + 1> starts_{}; // of each block, among the rows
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
#if defined(CPU_CAPABILITY_AVX512) || defined(__aarch64__)
  if (problem.uses_dot_products && problem.type == WeightType::Int8 && DotInt8::is_available()) {
    return run<DotInt8>(problem);
  }
#endif
#ifdef CPU_CAPABILITY_AVX512
  if (problem.uses_dot_products && problem.type == WeightType::BFloat16 &&
      DotBFloat16::is_available()) {
    return run<DotBFloat16>(problem);
  }
#endif
  problem.type == WeightType::Int8 ? run<PlainInt8>(problem) : run_floats(problem);
}

} // namespace

extern constinit const LinearKernels kLinearKernels{linear, row_norm, rotary};

} // namespace jagged::kernels::cpu::CPU_CAPABILITY
