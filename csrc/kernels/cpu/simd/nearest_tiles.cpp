// Nearest points in many dims. A product gives |p|^2 - 2 q.p for a tile of pairs, which rounds
// badly for close points. So it only rules points out, with a margin for its error, and the
// distances of the rest are computed from their differences.
#include "kernels/cpu/simd/search.h"

#include <span>

namespace jagged::kernels::cpu::CPU_CAPABILITY {
namespace {

// A tile has a row for each point and a lane for each query.
constexpr int64_t kQueries = 32, kPoints = 1024;
constexpr int64_t kMostBounded = 64; // of k, for Searcher::upper_bounds

template <class A, class Load>
C10_ALWAYS_INLINE A sum_of_squares(int64_t width, const Load& load) {
  Vec<A> sum(0);
  int64_t i = 0;
  for (; i + kLanes<A> <= width; i += kLanes<A>) {
    const Vec<A> part = load(i, kLanes<A>);
    sum = at::vec::fmadd(part, part, sum);
  }
  if (i < width) {
    const Vec<A> part = load(i, width - i);
    sum = at::vec::fmadd(part, part, sum);
  }
  return at::vec::vec_reduce_all<A>(std::plus{}, sum);
}

// NaN, which rules nothing out, if a product could overflow.
template <class A>
A square_norm(const A* row, int64_t width) {
  const A sum = sum_of_squares<A>(width, [&](int64_t i, int64_t n) { return fetch(row + i, n); });
  return sum <= std::numeric_limits<A>::max() / 8 ? sum : std::numeric_limits<A>::quiet_NaN();
}

template <class A>
class Searcher {
 public:
  Searcher(const Nearest& problem, const A* norms)
      : problem_(problem),
        norms_(norms),
        limit_(square_limit<A>(problem.radius)),
        margin_(3 * static_cast<A>(problem.width + 4) * std::numeric_limits<A>::epsilon()),
        tiny_(static_cast<A>(problem.width + 4) * std::numeric_limits<A>::min()) {}

  void run(int64_t set, int64_t first) {
    const int64_t width = problem_.width, points = problem_.points.size(set);
    const int64_t count = std::min(kQueries, problem_.queries.size(set) - first);
    const int64_t k = std::min(problem_.k, points);
    const Tile<const A> queries{problem_.queries.row<A>(set, first, width), width};
    const Tile<A> lanes = pack<A>(width, count, queries.transposed(), lane_scratch_, -2);
    std::array<A, kQueries> own_norms{};
    for (int64_t q = 0; q < count; ++q) {
      own_norms[q] = square_norm(queries.row(q), width);
      lists_[q].reset(k, limit_);
    }
    for (int64_t begin = 0; begin < points; begin += kPoints) {
      const int64_t rows = std::min(kPoints, points - begin);
      const Tile<const A> others{problem_.points.row<A>(set, begin, width), width};
      const A* norms = norms_ + problem_.points.offsets[set] + begin;
      const Tile<A> products = product_scratch_.tile(rows, count);
      gemm<A>(rows, products.row_stride, width, others, lanes, products, false);
      for (int64_t q = 0; q < count; q += kCount<A>) {
        const int used = std::min<int64_t>(kCount<A>, count - q);
        const Reals<A> own = reals_at(&own_norms[q]);
        Reals<A> bounds{};
        uint32_t open = 0; // A query is done when it has k duplicates.
        for (int lane = 0; lane < used; ++lane) {
          const auto [square, index] = lists_[q + lane].bound();
          bounds[lane] = square;
          open |= square > 0 || index >= begin ? 1U << lane : 0;
        }
        if (begin == 0 && k <= kMostBounded && rows >= 2 * k) {
          bounds = lesser(bounds, upper_bounds(products.from(0, q), rows, norms, k) +
                                      own * (1 + margin_) + tiny_);
        }
        const Reals<A> cuts = bounds - own * (1 - margin_) + tiny_;
        const size_t found = sift(products.from(0, q), rows, norms, cuts, open);
        for (const auto& [r, bits] : std::span(passed_).first(found)) {
          const A* point = others.row(r);
          for_each_bit(bits, [&, index = begin + r](int lane) {
            const A* query = queries.row(q + lane);
            const auto gap = [&](int64_t i, int64_t n) C10_ALWAYS_INLINE_ATTRIBUTE {
              return fetch(query + i, n) - fetch(point + i, n);
            };
            lists_[q + lane].offer(sum_of_squares<A>(width, gap), index);
          });
        }
      }
      for (int64_t q = 0; q < count && begin + rows < points; ++q) {
        lists_[q].tighten();
      }
    }
    for (int64_t q = 0; q < count; ++q) {
      lists_[q].write(problem_, problem_.queries.offsets[set] + first + q);
    }
  }

 private:
  // Each lane has k points within these, but for its own norm: it deals the points into 2k groups,
  // and takes the k-th least of the groups' least.
  Reals<A> upper_bounds(Tile<const A> products, int64_t rows, const A* norms, int64_t k) const {
    std::array<Reals<A>, kMostBounded> sorted;
    std::fill_n(sorted.begin(), k, Reals<A>{} + kInfinity<A>);
    for (int64_t group = 0; group < 2 * k; ++group) {
      Reals<A> least = Reals<A>{} + kInfinity<A>;
      for (int64_t r = group; r < rows; r += 2 * k) {
        least = lesser(least, reals_at(products.row(r)) + norms[r] * (1 + margin_));
      }
      for (Reals<A>& place : std::span(sorted).first(std::min(k, group + 1))) {
        least = greater(least, std::exchange(place, lesser(place, least)));
      }
    }
    return sorted[k - 1];
  }

  // Lists the rows that some lanes cannot rule out, and returns their number.
  size_t sift(Tile<const A> products, int64_t rows, const A* norms, Reals<A> cuts, uint32_t used) {
    size_t found = 0;
    for (int64_t r = 0; r < rows; ++r) {
      const Reals<A> least = reals_at(products.row(r)) + norms[r] * (1 - margin_);
      const uint32_t bits = ~bits_of(least > cuts) & used;
      passed_[found] = {r, bits};
      found += bits != 0 ? 1 : 0;
    }
    return found;
  }

  const Nearest& problem_;
  const A* norms_;
  const A limit_, margin_, tiny_;
  Scratch<A> lane_scratch_, product_scratch_;
  std::array<Shortlist<A>, kQueries> lists_;
  std::array<std::pair<int32_t, uint32_t>, kPoints> passed_;
};

template <class A>
void search(const Nearest& problem) {
  const int64_t width = problem.width;
  std::vector<A> norms(problem.points.offsets[problem.points.count]);
  parallel_for(std::ssize(norms), ceil_div(kGrain, width), [&](int64_t begin, int64_t end) {
    for (int64_t r = begin; r < end; ++r) {
      norms[r] = square_norm(problem.points.row<A>(0, r, width), width);
    }
  });
  std::vector<std::pair<int64_t, int64_t>> tasks;
  TaskQueue queue;
  for (int64_t i = 0; i < problem.queries.count; ++i) {
    for (int64_t q = 0; problem.points.size(i) > 0 && q < problem.queries.size(i); q += kQueries) {
      tasks.emplace_back(i, q);
      queue.add(kQueries * problem.points.size(i) * width);
    }
  }
  queue.run([&] {
    Searcher<A> searcher(problem, norms.data());
    queue.drain([&](int64_t task) { searcher.run(tasks[task].first, tasks[task].second); });
  });
}

} // namespace

void nearest_in_tiles(const Nearest& problem) {
  with_real_type(problem.dtype, [&]<class A>() { search<A>(problem); });
}

} // namespace jagged::kernels::cpu::CPU_CAPABILITY
