// Farthest point sampling.
#include "kernels/cpu/simd/search.h"

namespace jagged::kernels::cpu::CPU_CAPABILITY {
namespace {

// One set's points in blocks. A block has a few registers for each dim, and for each point's
// squared distance to the nearest pick. That is -1 for a pick, and 0 if the point is not finite.
template <class A>
class Sampler {
  static constexpr int kRegisters = 4;
  static constexpr int64_t kBlock = int64_t{kRegisters} * kCount<A>;
  static constexpr int64_t kBlocksOfGroup = 8;

 public:
  explicit Sampler(const Farthest& problem) : problem_(problem), width_(problem.width) {}

  void run(int64_t set) {
    const int64_t count = problem_.points.size(set);
    blocks_ = ceil_div(count, kBlock);
    data_.assign(blocks_ * (width_ + 1) * kRegisters, Reals<A>{} - 1);
    peaks_.resize(ceil_div(blocks_, kBlocksOfGroup));
    for (int64_t p = 0; p < count; ++p) {
      const A* point = problem_.points.row<A>(set, p, width_);
      for (int64_t d = 0; d < width_; ++d) {
        put(p, d, point[d]);
      }
      const bool is_finite =
          std::all_of(point, point + width_, [](A x) { return std::isfinite(x); });
      put(p, width_, is_finite ? kInfinity<A> : 0);
    }
    int64_t pick = 0;
    for (int64_t i = problem_.pick_offsets[set]; i < problem_.pick_offsets[set + 1]; ++i) {
      problem_.indices[i] = pick;
      put(pick, width_, -1);
      const A* point = problem_.points.row<A>(set, pick, width_);
      parallel_for(std::ssize(peaks_), ceil_div(4 * kGrain, kBlock * kBlocksOfGroup * (width_ + 1)),
                   [&](int64_t begin, int64_t end) {
                     width_ == 3 ? update(point, std::integral_constant<int64_t, 3>{}, begin, end)
                                 : update(point, width_, begin, end);
                   });
      pick = first_farthest();
    }
  }

 private:
  void put(int64_t point, int64_t dim, A value) {
    data_[(point / kBlock * (width_ + 1) + dim) * kRegisters + point % kBlock / kCount<A>]
         [point % kCount<A>] = value;
  }

  template <class Width>
  void update(const A* pick, Width width, int64_t begin, int64_t end) {
    for (int64_t group = begin; group < end; ++group) {
      Reals<A> peak = Reals<A>{} - 1;
      const int64_t last = std::min(blocks_, (group + 1) * kBlocksOfGroup);
      for (int64_t b = group * kBlocksOfGroup; b < last; ++b) {
        Reals<A>* block = &data_[b * (width + 1) * kRegisters];
        std::array<Reals<A>, kRegisters> sums{};
        for (int64_t d = 0; d < width; ++d, block += kRegisters) {
          unroll<kRegisters>([&](auto r) C10_ALWAYS_INLINE_ATTRIBUTE {
            const Reals<A> gap = block[r] - pick[d];
            sums[r] += gap * gap;
          });
        }
        unroll<kRegisters>([&](auto r) C10_ALWAYS_INLINE_ATTRIBUTE {
          block[r] = sums[r] = lesser(block[r], sums[r]);
        });
        peak = greater(peak, greater(greater(sums[0], sums[1]), greater(sums[2], sums[3])));
      }
      peaks_[group] = peak;
    }
  }

  int64_t first_farthest() const {
    Reals<A> peak = peaks_[0];
    for (const Reals<A>& other : peaks_) {
      peak = greater(peak, other);
    }
    A most = peak[0];
    unroll<kCount<A>>([&](auto lane) { most = greater<A>(most, peak[lane()]); });
    int64_t group = 0;
    while (bits_of(peaks_[group] == most) == 0) {
      ++group;
    }
    for (int64_t i = group * kBlocksOfGroup * kRegisters;; ++i) {
      const int64_t place = (i / kRegisters * (width_ + 1) + width_) * kRegisters + i % kRegisters;
      if (const uint32_t bits = bits_of(data_[place] == most)) {
        return i * kCount<A> + std::countr_zero(bits);
      }
    }
  }

  const Farthest& problem_;
  const int64_t width_;
  int64_t blocks_ = 0;
  std::vector<Reals<A>> data_, peaks_;
};

} // namespace

void farthest(const Farthest& problem) {
  const auto cost_of = [&](int64_t i) {
    return (problem.pick_offsets[i + 1] - problem.pick_offsets[i]) * problem.points.size(i);
  };
  double total = 0;
  for (int64_t i = 0; i < problem.points.count; ++i) {
    total += static_cast<double>(cost_of(i));
  }
  with_real_type(problem.dtype, [&]<class A>() {
    std::vector<int64_t> sets;
    TaskQueue queue;
    for (int64_t i = 0; i < problem.points.count; ++i) {
      // All threads share each step of a set that is too large for one.
      if (static_cast<double>(cost_of(i)) > total / static_cast<double>(thread_count()) &&
          problem.points.size(i) * problem.width >= 8 * kGrain) {
        Sampler<A>(problem).run(i);
      } else if (cost_of(i) > 0) {
        sets.push_back(i);
        queue.add(cost_of(i) * 8);
      }
    }
    queue.run([&] {
      Sampler<A> sampler(problem);
      queue.drain([&](int64_t task) { sampler.run(sets[task]); });
    });
  });
}

} // namespace jagged::kernels::cpu::CPU_CAPABILITY
