// What the searches share.
#pragma once

#include "kernels/cpu/parallel.h"
#include "kernels/cpu/search.h"
#include "kernels/cpu/simd/tiles.h"

#include <bit>
#include <cstring>

namespace jagged::kernels::cpu::CPU_CAPABILITY {

constexpr int64_t kMostTreeDims = 8;

void nearest_in_trees(const Nearest&);
void nearest_in_tiles(const Nearest&);
void farthest(const Farthest&);
void maxsim(const MaxSim&);
void take_roots(int64_t count, float* squares);
void divide_by_distances(int64_t count, const float* gradients, const float* distances,
                         float* ratios);

template <class Body>
void with_real_type(DType dtype, const Body& body) {
  dtype == DType::Double ? body.template operator()<double>() : body.template operator()<float>();
}

// A register of reals, and one of as many integers. Comparisons give 0 or -1 in each lane.
template <class A>
using Index = std::conditional_t<sizeof(A) == 4, int32_t, int64_t>;
template <class A>
using Reals = typename Integers<A>::Vector;
template <class A>
using Indices = typename Integers<Index<A>>::Vector;
template <class A>
constexpr int kCount = Integers<A>::kLanes;

template <class A>
C10_ALWAYS_INLINE Reals<A> reals_at(const A* from) {
  Reals<A> result;
  std::memcpy(&result, from, sizeof(result));
  return result;
}

// Both keep `known` if the other is NaN.
template <class V>
C10_ALWAYS_INLINE V lesser(V known, V other) {
  return other < known ? other : known;
}
template <class V>
C10_ALWAYS_INLINE V greater(V known, V other) {
  return other > known ? other : known;
}

// A bit for each lane of a comparison's result.
template <class Mask>
C10_ALWAYS_INLINE uint32_t bits_of(Mask mask) {
  constexpr int kBytes = sizeof(mask[0]);
#if defined(CPU_CAPABILITY_AVX512)
  const auto all = std::bit_cast<__m512i>(mask);
  return kBytes == 4 ? _mm512_movepi32_mask(all) : _mm512_movepi64_mask(all);
#elif defined(CPU_CAPABILITY_AVX2)
  return kBytes == 4 ? _mm256_movemask_ps(std::bit_cast<__m256>(mask))
                     : _mm256_movemask_pd(std::bit_cast<__m256d>(mask));
#else
  uint32_t bits = 0;
  unroll<kRegisterBytes / kBytes>([&](auto i) { bits |= mask[i()] & (1U << i); });
  return bits;
#endif
}

template <class Body>
C10_ALWAYS_INLINE void for_each_bit(uint32_t bits, const Body& body) {
  for (; bits != 0; bits &= bits - 1) {
    body(std::countr_zero(bits));
  }
}

// The largest finite square whose root is within the radius.
template <class A>
A square_limit(double given) {
  constexpr A kMost = std::numeric_limits<A>::max();
  const auto radius = static_cast<A>(std::min<double>(given, kMost));
  A square = std::min(radius * radius, kMost);
  while (std::sqrt(square) > radius) {
    square = std::nextafter(square, A{0});
  }
  while (square < kMost && std::sqrt(std::nextafter(square, kMost)) <= radius) {
    square = std::nextafter(square, kMost);
  }
  return square;
}

// One query's nearest points so far, by squared distance and then by index.
template <class A>
class Shortlist {
 public:
  using Entry = std::pair<A, Index<A>>;

  void reset(int64_t k, A limit) {
    k_ = k;
    bound_ = {limit, std::numeric_limits<Index<A>>::max()};
    entries_.clear();
  }
  // Only what comes before this can be among the nearest.
  const Entry& bound() const { return bound_; }

  void offer(A square, int64_t index) {
    if (const Entry entry(square, index); entry < bound_) {
      entries_.push_back(entry);
      if (std::ssize(entries_) >= 2 * k_) {
        tighten();
      }
    }
  }
  void tighten() {
    if (std::ssize(entries_) >= k_) {
      std::nth_element(entries_.begin(), entries_.begin() + k_ - 1, entries_.end());
      entries_.resize(k_);
      bound_ = entries_.back();
    }
  }
  void write(const Nearest& problem, int64_t row) {
    std::ranges::sort(entries_);
    for (int64_t i = 0; i < std::min<int64_t>(k_, std::ssize(entries_)); ++i) {
      static_cast<A*>(problem.distances)[row * problem.k + i] = std::sqrt(entries_[i].first);
      problem.indices[row * problem.k + i] = entries_[i].second;
    }
  }

 private:
  int64_t k_ = 0;
  Entry bound_;
  std::vector<Entry> entries_;
};

} // namespace jagged::kernels::cpu::CPU_CAPABILITY
