// Loads, stores and arithmetic on top of at::vec.
#pragma once

#include "kernels/common/dtypes.h"

#include <ATen/cpu/vec/functional.h>
#include <ATen/cpu/vec/vec.h>

#include <array>
#include <limits>
#include <utility>

namespace jagged::kernels::cpu::CPU_CAPABILITY {

using Types = Dispatch<c10::BFloat16, c10::Half>;

#if defined(CPU_CAPABILITY_AVX512)
constexpr int kRegisterBytes = 64;
#elif defined(CPU_CAPABILITY_AVX2)
constexpr int kRegisterBytes = 32;
#else
constexpr int kRegisterBytes = 16;
#endif

#if defined(CPU_CAPABILITY_AVX512) || defined(__aarch64__)
constexpr int kVectorRegisters = 32;
#else
constexpr int kVectorRegisters = 16;
#endif

// A register of integers, as the compiler's own vector type. Its comparisons give 0 or -1.
template <class K>
struct Integers {
  using Vector [[gnu::vector_size(kRegisterBytes)]] = K;
  static constexpr int kLanes = kRegisterBytes / sizeof(K);
};

// The vector in which T is computed.
template <class T>
using Vec = at::vec::Vectorized<Acc<T>>;

template <class T>
constexpr int64_t kLanes = Vec<T>::size();

template <class T>
constexpr Acc<T> kInfinity = std::numeric_limits<Acc<T>>::infinity();

constexpr int64_t round_up(int64_t value, int64_t step) {
  return ceil_div(value, step) * step;
}

// Calls body(integral_constant i) for each i below N.
template <int N, class Body>
C10_ALWAYS_INLINE void unroll(const Body& body) {
  [&]<int... I>(std::integer_sequence<int, I...>) C10_ALWAYS_INLINE_ATTRIBUTE {
    (body(std::integral_constant<int, I>{}), ...);
  }(std::make_integer_sequence<int, N>{});
}

template <class T>
C10_ALWAYS_INLINE Vec<T> fetch(const T* from) {
  if constexpr (kIsHalf<T>) {
    Vec<T> wide;
    at::vec::load_to_float(from, wide);
    return wide;
  } else {
    return Vec<T>::loadu(from);
  }
}

template <class T>
C10_ALWAYS_INLINE Vec<T> fetch(const T* from, int64_t count) {
  if constexpr (kIsHalf<T>) {
    std::array<T, kLanes<T>> padded{};
    std::copy_n(from, count, padded.data());
    return fetch(padded.data());
  } else {
    return Vec<T>::loadu(from, count);
  }
}

template <class T>
C10_ALWAYS_INLINE void store(T* to, const Vec<T>& value, int64_t count = kLanes<T>) {
#ifdef CPU_CAPABILITY_AVX512
  if constexpr (std::is_same_v<T, c10::BFloat16>) {
    // Rounds to the nearest even, in half the instructions that at::vec takes for one vector.
    const __m512i bits = _mm512_castps_si512(value);
    const __mmask16 is_odd = _mm512_test_epi32_mask(bits, _mm512_set1_epi32(0x10000));
    const __m512i half =
        _mm512_mask_blend_epi32(is_odd, _mm512_set1_epi32(0x7FFF), _mm512_set1_epi32(0x8000));
    const __m512i rounded = _mm512_mask_add_epi32(
        _mm512_set1_epi32(0x7FC00000), _mm512_cmp_ps_mask(value, value, _CMP_ORD_Q), bits, half);
    const __m256i narrow = _mm512_cvtepi32_epi16(_mm512_srli_epi32(rounded, 16));
    return count == kLanes<T> ? _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), narrow)
                              : _mm256_mask_storeu_epi16(to, (1U << count) - 1, narrow);
  }
#endif
  if constexpr (kIsHalf<T>) {
    std::array<T, 2 * kLanes<T>> narrow;
    at::vec::convert_from_float<T>(value, value).store(narrow.data());
    std::copy_n(narrow.data(), count, to);
  } else {
    value.store(to, count);
  }
}

template <class A>
C10_ALWAYS_INLINE A first_lane(const at::vec::Vectorized<A>& vector) {
  std::array<A, at::vec::Vectorized<A>::size()> lanes;
  vector.store(lanes.data());
  return lanes[0];
}

// exp(x) for x of about 0 or less, as softmax needs it: within 3e-7, NaN for NaN, 0 below -88.
template <class A>
C10_ALWAYS_INLINE at::vec::Vectorized<A> exp_negative(const at::vec::Vectorized<A>& x) {
#if defined(CPU_CAPABILITY_AVX2) || defined(CPU_CAPABILITY_AVX512) || defined(__aarch64__)
  if constexpr (std::is_same_v<A, float>) {
    using V = at::vec::Vectorized<float>;
    using at::vec::fmadd;
    // Adding kShift rounds to an integer n and leaves n + 127, the exponent of 2^n, in the low
    // bits.
    const V kShift(12582912.0F + 127.0F);
    const V kLog2e(1.44269504F);
    const V clamped = at::vec::clamp_min(x, V(-88.0F));
    const V shifted = fmadd(clamped, kLog2e, kShift);
    const V fraction = fmadd(clamped, kLog2e, kShift - shifted);
    // A minimax fit of 2^fraction on [-0.5, 0.5].
    V power = fmadd(V(0.00132647273F), fraction, V(0.00967151299F));
    power = fmadd(power, fraction, V(0.0555073358F));
    power = fmadd(power, fraction, V(0.240222424F));
    power = fmadd(power, fraction, V(0.693147004F));
    power = fmadd(power, fraction, V(1.0F));
    return power * at::vec::cast<float>(at::vec::cast<int32_t>(shifted)
                                        << at::vec::Vectorized<int32_t>(23));
  }
#endif
  return x.exp();
}

} // namespace jagged::kernels::cpu::CPU_CAPABILITY
