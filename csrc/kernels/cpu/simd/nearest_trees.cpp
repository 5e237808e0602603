// Nearest points in few dims, by k-d trees. The queries get trees too, so that a register's worth
// of close ones can walk the points' tree together.
//
// Each node knows its least index, so a tie never makes a search visit more nodes than it needs.
#include "kernels/cpu/simd/search.h"

#include <mutex>
#include <optional>
#include <span>

namespace jagged::kernels::cpu::CPU_CAPABILITY {
namespace {

// Every leaf but a tree's last is full.
constexpr int64_t kLeaf = 16;
// Up to this k, sorting in registers beats a shortlist for each query.
constexpr int64_t kMostSorted = 96;

// Dims beyond the data's own hold zeros.
template <class A, int D>
struct Point {
  std::array<A, D> at;
  Index<A> index;
};

template <class A, int D>
struct Bounds {
  std::array<A, D> low, high;
  Index<A> least;
};

// Its box is followed by those of its first half, and then by those of its second.
struct Node {
  int64_t box, first, size;

  bool is_leaf() const { return size <= kLeaf; }
  std::pair<Node, Node> halves() const {
    const int64_t leaves = ceil_div(size, 2 * kLeaf), own = leaves * kLeaf;
    return {{box + 1, first, own}, {box + 2 * leaves, first + own, size - own}};
  }
};

// A tree for each set, without the points that are not finite.
template <class A, int D>
class Forest {
 public:
  std::vector<Node> roots;
  std::unique_ptr<Point<A, D>[]> points; // NOLINT(modernize-avoid-c-arrays): left uninitialised
  std::vector<Bounds<A, D>> boxes;

  Forest(const Sets& sets, int64_t width) : points(new Point<A, D>[sets.offsets[sets.count]]) {
    TaskQueue whole, parts;
    int64_t count = 0;
    for (int64_t i = 0; i < sets.count; ++i) {
      roots.push_back({count, sets.offsets[i], 0});
      count += 2 * ceil_div(sets.size(i), kLeaf);
      whole.add(sets.size(i) * kCostOfPoint);
    }
    boxes.resize(count);
    std::vector<Node> later;
    std::mutex mutex;
    whole.run([&] {
      std::vector<Node> own;
      Spare spare;
      whole.drain([&](int64_t i) {
        read(sets, i, width);
        build(roots[i], roots[i].size > kPart ? &own : nullptr, spare);
      });
      const std::scoped_lock lock(mutex);
      later.insert(later.end(), own.begin(), own.end());
    });
    std::ranges::for_each(later, [&](const Node& node) { parts.add(node.size * kCostOfPoint); });
    parts.run([&] {
      Spare spare;
      parts.drain([&](int64_t i) { build(later[i], nullptr, spare); });
    });
  }

 private:
  static constexpr int64_t kPart = 16384, kCostOfPoint = 2048;

  using Spare = std::vector<Point<A, D>>;

  void read(const Sets& sets, int64_t i, int64_t width) {
    Node& root = roots[i];
    for (int64_t p = 0; p < sets.size(i); ++p) {
      Point<A, D> point{{}, static_cast<Index<A>>(p)};
      const A* row = sets.row<A>(i, p, width);
      unroll<D>([&](auto d) { point.at[d] = d < width ? row[d] : 0; });
      points[root.first + root.size] = point;
      root.size += std::ranges::all_of(point.at, [](A x) { return std::isfinite(x); }) ? 1 : 0;
    }
  }

  // With `later`, it leaves the nodes below some size for other threads.
  void build(const Node& node, std::vector<Node>* later, Spare& spare) {
    if (node.size == 0) {
      return;
    }
    if (later != nullptr && node.size <= kPart) {
      return later->push_back(node);
    }
    const std::span own(&points[node.first], node.size);
    Bounds<A, D> box{own[0].at, own[0].at, own[0].index};
    for (const Point<A, D>& point : own) {
      unroll<D>([&](auto d) {
        box.low[d] = lesser(box.low[d], point.at[d]);
        box.high[d] = greater(box.high[d], point.at[d]);
      });
      box.least = lesser(box.least, point.index);
    }
    boxes[node.box] = box;
    if (node.is_leaf()) {
      return;
    }
    int dim = 0;
    for (int d = 1; d < D; ++d) {
      dim = box.high[d] - box.low[d] > box.high[dim] - box.low[dim] ? d : dim;
    }
    const auto [first, second] = node.halves();
    spare.resize(std::max(spare.size(), own.size()));
    split(own, first.size, dim, spare.data());
    build(first, later, spare);
    build(second, later, spare);
  }

  // std::nth_element, whose first steps here have no branch to mispredict.
  static void split(std::span<Point<A, D>> all, int64_t count, int dim, Point<A, D>* spare) {
    const auto is_before = [dim](const Point<A, D>& a, const Point<A, D>& b) -> bool {
      return (a.at[dim] < b.at[dim]) | ((a.at[dim] == b.at[dim]) & (a.index < b.index));
    };
    for (int steps = 0; steps < 48 && all.size() > 2 && count > 0; ++steps) {
      std::array three{all[all.size() / 4], all[all.size() / 2], all[all.size() * 3 / 4]};
      const Point<A, D> pivot = std::max(
          std::min(three[0], three[1], is_before),
          std::min(std::max(three[0], three[1], is_before), three[2], is_before), is_before);
      // No step reads what an earlier one wrote, so none waits for it.
      const A limit = pivot.at[dim];
      int64_t before = 0, after = 0;
      for (const Point<A, D>& place : all) {
        const A at = place.at[dim];
        // As bytes it moves in one piece. A read of several fresh writes would stall.
        const auto point = std::bit_cast<std::array<std::byte, sizeof(place)>>(place);
        const bool goes_first = (at < limit) | ((at == limit) & (place.index < pivot.index));
        std::memcpy(&all[before], &point, sizeof(point));
        std::memcpy(&spare[after], &point, sizeof(point));
        before += static_cast<int64_t>(goes_first);
        after += static_cast<int64_t>(!goes_first);
      }
      std::copy_n(spare, after, all.begin() + before);
      all = before > count ? all.first(before) : all.subspan(before);
      count -= before > count ? 0 : before;
    }
    if (count > 0) {
      std::nth_element(all.begin(), all.begin() + count, all.end(), is_before);
    }
  }
};

// What a point must come before, in each lane. Squares compare as the integers with their bits.
template <class A>
struct Place {
  Indices<A> square, index;

  C10_ALWAYS_INLINE Indices<A> follows(Reals<A> other, Index<A> other_index) const {
    return square > std::bit_cast<Indices<A>>(other) + (index > other_index);
  }
  static Place last(A limit, int used) {
    Place place{Indices<A>{} - 1, Indices<A>{} + std::numeric_limits<Index<A>>::max()};
    for (int lane = 0; lane < used; ++lane) {
      place.square[lane] = std::bit_cast<Index<A>>(limit);
    }
    return place;
  }
};

// The nearest points so far, in two forms with one interface.
template <class A>
class SortedLanes {
 public:
  void reset(int64_t k, A limit, int used) {
    k_ = k;
    filled_ = Indices<A>{};
    most_filled_ = 0;
    std::fill_n(places_.begin(), k, Place<A>::last(limit, used));
  }
  const Place<A>& bound() const { return places_[k_ - 1]; }

  C10_ALWAYS_INLINE void insert(Reals<A> square, Index<A> index, Indices<A> moves) {
    const Place<A> own{std::bit_cast<Indices<A>>(square), Indices<A>{} + index};
    // Within a small radius, the last places stay empty in every lane.
    filled_ -= moves;
    most_filled_ += bits_of(filled_ > most_filled_) != 0 ? 1 : 0;
    const int64_t last = std::min<int64_t>(k_, most_filled_) - 1;
    Place<A> here = places_[last];
    for (int64_t i = last; i > 0; --i) {
      const Place<A> above = places_[i - 1];
      const Indices<A> sinks = above.follows(square, index);
      places_[i] = {sinks   ? above.square
                    : moves ? own.square
                            : here.square,
                    sinks   ? above.index
                    : moves ? own.index
                            : here.index};
      here = above;
      moves = sinks;
    }
    places_[0] = {moves ? own.square : here.square, moves ? own.index : here.index};
  }

  void write(const Nearest& problem, int lane, int64_t row) const {
    for (int64_t i = 0; i < k_ && places_[i].index[lane] < std::numeric_limits<Index<A>>::max();
         ++i) {
      static_cast<A*>(problem.distances)[row * problem.k + i] =
          std::sqrt(std::bit_cast<A>(Index<A>{places_[i].square[lane]}));
      problem.indices[row * problem.k + i] = places_[i].index[lane];
    }
  }

 private:
  int64_t k_ = 0;
  Indices<A> filled_{}; // how many points each lane has taken in
  Index<A> most_filled_ = 0;
  std::array<Place<A>, kMostSorted> places_{};
};

template <class A>
class ListedLanes {
 public:
  void reset(int64_t k, A limit, int used) {
    bound_ = Place<A>::last(limit, used);
    std::ranges::for_each(lists_, [&](Shortlist<A>& list) { list.reset(k, limit); });
  }
  const Place<A>& bound() const { return bound_; }

  void insert(Reals<A> square, Index<A> index, Indices<A> moves) {
    for_each_bit(bits_of(moves), [&](int lane) {
      lists_[lane].offer(square[lane], index);
      bound_.square[lane] = std::bit_cast<Index<A>>(lists_[lane].bound().first);
      bound_.index[lane] = lists_[lane].bound().second;
    });
  }
  void write(const Nearest& problem, int lane, int64_t row) { lists_[lane].write(problem, row); }

 private:
  Place<A> bound_{};
  std::array<Shortlist<A>, kCount<A>> lists_;
};

template <class A, int D, class Best>
class Walker {
 public:
  Walker(const Nearest& problem, const Forest<A, D>& forest)
      : problem_(problem), forest_(forest), limit_(square_limit<A>(problem.radius)) {}

  void search(int64_t set, const Point<A, D>* queries, int count) {
    for (int lane = 0; lane < kCount<A>; ++lane) {
      unroll<D>([&](auto d) { at_[d][lane] = queries[std::min(lane, count - 1)].at[d]; });
    }
    const Node& root = forest_.roots[set];
    best_.reset(std::min(problem_.k, root.size), limit_, count);
    visit(root);
    for (int lane = 0; lane < count; ++lane) {
      best_.write(problem_, lane, problem_.queries.offsets[set] + queries[lane].index);
    }
  }

 private:
  // It rounds as a point's distance does, and so is never above that of a point in the box.
  C10_ALWAYS_INLINE Reals<A> square_to(const Bounds<A, D>& box) const {
    Reals<A> sum{};
    unroll<D>([&](auto d) C10_ALWAYS_INLINE_ATTRIBUTE {
      const Reals<A> gap = greater(greater(Reals<A>{}, box.low[d] - at_[d]), at_[d] - box.high[d]);
      sum += gap * gap;
    });
    return sum;
  }

  void visit(const Node& node) {
    if (node.is_leaf()) {
      for (const Point<A, D>& point : std::span(&forest_.points[node.first], node.size)) {
        Reals<A> sum{};
        unroll<D>([&](auto d) C10_ALWAYS_INLINE_ATTRIBUTE {
          const Reals<A> gap = at_[d] - point.at[d];
          sum += gap * gap;
        });
        if (const Indices<A> moves = best_.bound().follows(sum, point.index); bits_of(moves) != 0) {
          best_.insert(sum, point.index, moves);
        }
      }
      return;
    }
    auto [near, far] = node.halves();
    Reals<A> to_near = square_to(forest_.boxes[near.box]);
    Reals<A> to_far = square_to(forest_.boxes[far.box]);
    if (std::popcount(bits_of(to_far < to_near)) > std::popcount(bits_of(to_near < to_far))) {
      std::swap(near, far);
      std::swap(to_near, to_far);
    }
    if (bits_of(best_.bound().follows(to_near, forest_.boxes[near.box].least)) != 0) {
      visit(near);
    }
    if (bits_of(best_.bound().follows(to_far, forest_.boxes[far.box].least)) != 0) {
      visit(far);
    }
  }

  const Nearest& problem_;
  const Forest<A, D>& forest_;
  const A limit_;
  std::array<Reals<A>, D> at_{};
  Best best_;
};

template <class A, int D, class Best>
void walk(const Nearest& problem, const Forest<A, D>& queries, const Forest<A, D>& points) {
  constexpr int64_t kQueriesOfTask = 16 * kLeaf;
  std::vector<std::pair<int64_t, int64_t>> tasks;
  TaskQueue queue;
  for (int64_t i = 0; i < problem.queries.count; ++i) {
    const int64_t count = points.roots[i].size > 0 ? queries.roots[i].size : 0;
    for (int64_t first = 0; first < count; first += kQueriesOfTask) {
      tasks.emplace_back(i, first);
      queue.add(std::min(kQueriesOfTask, count - first) * 4096);
    }
  }
  queue.run([&] {
    Walker<A, D, Best> walker(problem, points);
    queue.drain([&](int64_t task) {
      const auto [set, first] = tasks[task];
      const Node& root = queries.roots[set];
      const int64_t end = std::min(first + kQueriesOfTask, root.size);
      for (int64_t q = first; q < end; q += kCount<A>) {
        walker.search(set, &queries.points[root.first + q], std::min<int64_t>(kCount<A>, end - q));
      }
    });
  });
}

template <class A, int D>
void search(const Nearest& problem) {
  const Sets &ours = problem.queries, &theirs = problem.points;
  const Forest<A, D> points(theirs, problem.width);
  std::optional<Forest<A, D>> own;
  if (ours.data != theirs.data ||
      !std::equal(ours.offsets, ours.offsets + ours.count + 1, theirs.offsets)) {
    own.emplace(ours, problem.width);
  }
  (problem.k <= kMostSorted ? walk<A, D, SortedLanes<A>>
                            : walk<A, D, ListedLanes<A>>)(problem, own ? *own : points, points);
}

} // namespace

void nearest_in_trees(const Nearest& problem) {
  with_real_type(problem.dtype, [&]<class A>() {
    problem.width <= 3 ? search<A, 3>(problem) : search<A, kMostTreeDims>(problem);
  });
}

} // namespace jagged::kernels::cpu::CPU_CAPABILITY
