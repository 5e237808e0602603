// The linear kernel's inner loops, which multiply a few packed rows by a few columns of weights.
#pragma once

#include "kernels/cpu/simd/linear_formats.h"

namespace jagged::kernels::cpu::CPU_CAPABILITY {

constexpr int64_t kWidth = Floats::size();
// The block of results that stays in registers: 12 of 16, or 24 of 32.
constexpr int kRows = kVectorRegisters * 3 / 8;
constexpr int64_t kColumns = 2 * kWidth;
constexpr int64_t kGroup = kPanel * kPanel; // words of weights

// The sums of one block, before the bias.
struct alignas(64) Block {
  std::array<int32_t, kRows * kColumns> words;
};

// The weights that the next block of columns will need, asked for a few cache lines at a time.
struct Lookahead {
  const int32_t* next;
  int64_t pairs;  // of cache lines, for each group of words
  int64_t stride; // from one pair to the next

  C10_ALWAYS_INLINE void request() {
    for (int64_t pair = 0; pair < pairs; ++pair, next += stride) {
      __builtin_prefetch(next, 0, 2);
      __builtin_prefetch(next + kPanel, 0, 2);
    }
  }
};

// The two vectors of weights that a block needs for each word of its inputs.
struct Columns {
  const int32_t* first;
  int64_t gap; // to the second

  Columns(const int32_t* weights, int64_t stored_groups)
      : first(weights), gap(stored_groups * kGroup) {}

  C10_ALWAYS_INLINE const int32_t* at(int64_t word, int side) const {
    return first + word * kPanel + side * (kWidth == kPanel ? gap : kWidth);
  }

  // Few rows wait for the memory, so they ask for their own weights ahead.
  template <int R>
  C10_ALWAYS_INLINE void request(int64_t word) const {
    constexpr int64_t kAhead = 32;
    if constexpr (R < kRows / 2) {
      __builtin_prefetch(at(word + kAhead, 0), 0, 3);
      if constexpr (kWidth == kPanel) {
        __builtin_prefetch(at(word + kAhead, 1), 0, 3);
      }
    }
  }
};

// Inputs are packed in groups of 16 words, as [group][row][word]. Each of a format's steps takes
// one group of them, and all its steps take the same group of weights.
template <class Format, int R>
void multiply(const int32_t* inputs, Columns weights, int64_t groups, const Lookahead& given,
              Block& block) {
  Lookahead ahead{given.next, given.pairs, given.stride};
  std::array<Words, size_t{2} * R> sums;
  unroll<2 * R>([&](auto i) C10_ALWAYS_INLINE_ATTRIBUTE { sums[i] = Words(0); });
  for (; groups > 0; weights.first += kGroup) {
    unroll<Format::kSteps>([&](auto step) C10_ALWAYS_INLINE_ATTRIBUTE {
      if (groups-- <= 0) {
        return;
      }
      ahead.request();
#pragma GCC unroll 2
      for (int64_t word = 0; word < kPanel; ++word) {
        weights.request<R>(word / Format::kSteps + step * kPanel / Format::kSteps);
        const Words left = Format::weight_part(Words::loadu(weights.at(word, 0)), step);
        const Words right = Format::weight_part(Words::loadu(weights.at(word, 1)), step);
        unroll<R>([&](auto r) C10_ALWAYS_INLINE_ATTRIBUTE {
          const Words input(inputs[r * kPanel + word]);
          sums[2 * r] = Format::add(sums[2 * r], input, left);
          sums[2 * r + 1] = Format::add(sums[2 * r + 1], input, right);
        });
      }
      inputs += kRows * kPanel;
    });
  }
  unroll<2 * R>([&](auto i)
                    C10_ALWAYS_INLINE_ATTRIBUTE { sums[i].store(&block.words[i * kWidth]); });
}

// A run of words is summed in 16 bits first. Its weights take the registers, so the block's sums
// stay in memory.
template <SumsInRuns Format, int R>
void multiply_in_runs(const int32_t* inputs, Columns weights, int64_t groups,
                      const Lookahead& given, Block& block) {
  Lookahead ahead{given.next, given.pairs, given.stride};
  std::fill_n(block.words.begin(), R * kColumns, 0);
  for (; groups > 0; --groups, weights.first += kGroup, inputs += kRows * kPanel) {
    ahead.request();
#pragma GCC unroll 1
    for (int64_t word = 0; word < kPanel; word += kInt8Run) {
      std::array<Words, 2 * kInt8Run> run;
      unroll<kInt8Run>([&](auto w) C10_ALWAYS_INLINE_ATTRIBUTE {
        weights.request<R>(word + w);
        run[2 * w] = Words::loadu(weights.at(word + w, 0));
        run[2 * w + 1] = Words::loadu(weights.at(word + w, 1));
      });
      unroll<R>([&](auto r) C10_ALWAYS_INLINE_ATTRIBUTE {
        std::array<Words, 2> halves;
        unroll<kInt8Run>([&](auto w) C10_ALWAYS_INLINE_ATTRIBUTE {
          const Words input(inputs[r * kPanel + word + w]);
          unroll<2>([&](auto side) C10_ALWAYS_INLINE_ATTRIBUTE {
            halves[side] = w == 0 ? Format::begin_run(input, run[side])
                                  : Format::extend_run(halves[side], input, run[2 * w + side]);
          });
        });
        unroll<2>([&](auto side) C10_ALWAYS_INLINE_ATTRIBUTE {
          Format::end_run(halves[side], &block.words[r * kColumns + side * kWidth]);
        });
      });
    }
  }
}

} // namespace jagged::kernels::cpu::CPU_CAPABILITY
