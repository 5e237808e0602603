// How the linear kernel multiplies each type of weight.
//
// A format takes a word of the input and a vector of words of weights. With one step, it multiplies
// them as they are. With more, each step widens one part of each word.
#pragma once

#include "kernels/cpu/linear.h"
#include "kernels/cpu/simd/vec.h"

#if defined(__aarch64__) && !defined(__ARM_FEATURE_DOTPROD)
#include <sys/auxv.h>
#endif

namespace jagged::kernels::cpu::CPU_CAPABILITY {

using Floats = at::vec::Vectorized<float>;
using Words = at::vec::Vectorized<int32_t>;

C10_ALWAYS_INLINE Floats as_floats(const Words& words) {
  return at::vec::cast<float>(words);
}
C10_ALWAYS_INLINE Words as_words(const Floats& floats) {
  return at::vec::cast<int32_t>(floats);
}

struct Float32 {
  static constexpr WeightType kType = WeightType::Float32;
  static constexpr int kSteps = 1;
  static C10_ALWAYS_INLINE Words input_part(const Words& word, int /*step*/) { return word; }
  static C10_ALWAYS_INLINE Words weight_part(const Words& word, int /*step*/) { return word; }
  static C10_ALWAYS_INLINE Words add(const Words& sum, const Words& input, const Words& weight) {
    return as_words(at::vec::fmadd(as_floats(input), as_floats(weight), as_floats(sum)));
  }
};

// Float32 inputs, with weights that are stored as bfloat16.
struct HalvedWeights : Float32 {
  static constexpr int kSteps = 2;
  static C10_ALWAYS_INLINE Words weight_part(const Words& word, int step) {
    return step == 0 ? word << Words(16) : word & Words(-65536);
  }
};

template <class Format>
concept SumsInRuns = requires { Format::end_run; };

// Inputs are bytes from kLeast to kLeast + kLevels + 1, and weights signed ones.
#if defined(CPU_CAPABILITY_AVX2) || defined(CPU_CAPABILITY_AVX512)
// Each half of a word sums its products over a run; see kInt8Run. Assembly keeps the compiler from
// reordering the sums, for which it lacks the registers.
struct PlainInt8 : Float32 {
  static constexpr WeightType kType = WeightType::Int8;
  static constexpr float kLeast = 0, kLevels = 126;
#ifdef CPU_CAPABILITY_AVX512
  using Register = __m512i;
#else
  using Register = __m256i;
#endif
  static C10_ALWAYS_INLINE Words begin_run(Register input, Register weight) {
    Register halves;
    asm volatile("vpmaddubsw %2, %1, %0" : "=v"(halves) : "v"(input), "v"(weight));
    return halves;
  }
  static C10_ALWAYS_INLINE Words extend_run(Register halves, Register input, Register weight) {
    asm volatile("vpaddw %1, %0, %0" : "+v"(halves) : "v"(Register(begin_run(input, weight))));
    return halves;
  }
  static C10_ALWAYS_INLINE void end_run(Register halves, int32_t* sums) {
    auto& stored = *reinterpret_cast<Register*>(sums);
    asm volatile("vpmaddwd %2, %0, %0\n\tvpaddd %1, %0, %0\n\tvmovaps %0, %1"
                 : "+&v"(halves), "+m"(stored)
                 : "v"(Register(Words(0x10001))));
  }
};
#else
struct PlainInt8 {
  static constexpr WeightType kType = WeightType::Int8;
  static constexpr float kLeast = 0, kLevels = 254;
  static constexpr int kSteps = 4;
  static C10_ALWAYS_INLINE Words input_part(const Words& word, int step) {
    return (word >> Words(8 * step)) & Words(0xFF);
  }
  static C10_ALWAYS_INLINE Words weight_part(const Words& word, int step) {
    return (word << Words(24 - 8 * step)) >> Words(24);
  }
  static C10_ALWAYS_INLINE Words add(const Words& sum, const Words& input, const Words& weight) {
    return sum + input * weight;
  }
};
#endif

#ifdef CPU_CAPABILITY_AVX512
// Not every CPU with AVX-512 has these two instructions. As assembly they need no compiler flag,
// which would let them into other code.
struct DotBFloat16 : Float32 {
  static constexpr WeightType kType = WeightType::BFloat16;
  static bool is_available() { return __builtin_cpu_supports("avx512bf16"); }
  static C10_ALWAYS_INLINE Words add(__m512i sum, __m512i input, __m512i weight) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(input), "v"(weight));
    return sum;
  }
};

struct DotInt8 : Float32 {
  static constexpr WeightType kType = WeightType::Int8;
  static constexpr float kLeast = 0, kLevels = 254;
  static bool is_available() { return __builtin_cpu_supports("avx512vnni"); }
  static C10_ALWAYS_INLINE Words add(__m512i sum, __m512i input, __m512i weight) {
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(input), "v"(weight));
    return sum;
  }
};
#elif defined(__aarch64__)
// Arm's instruction takes signed bytes on both sides.
struct DotInt8 : Float32 {
  static constexpr WeightType kType = WeightType::Int8;
  static constexpr float kLeast = -128, kLevels = 254;
#ifdef __ARM_FEATURE_DOTPROD
  static bool is_available() { return true; }
  static C10_ALWAYS_INLINE Words add(int32x4_t sum, int32x4_t input, int32x4_t weight) {
    return vdotq_s32(sum, vreinterpretq_s8_s32(input), vreinterpretq_s8_s32(weight));
  }
#else
  static bool is_available() { return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0; }
  static C10_ALWAYS_INLINE Words add(int32x4_t sum, int32x4_t input, int32x4_t weight) {
    asm(".arch armv8.2-a+dotprod\n\tsdot %0.4s, %1.16b, %2.16b"
        : "+w"(sum)
        : "w"(input), "w"(weight));
    return sum;
  }
#endif
};
#endif

} // namespace jagged::kernels::cpu::CPU_CAPABILITY
