// Late interaction: each row of a query meets its best match in a document.
#include "kernels/cpu/simd/search.h"

#include <numeric>

namespace jagged::kernels::cpu::CPU_CAPABILITY {
namespace {

// A tile has a row for each of a document's, and a lane for each of a panel of the queries' rows.
template <class A>
constexpr int64_t kPanel = kLanes<A> * (kVectorRegisters / 8);
constexpr int64_t kRows = 96;
// A task is one document and a group of whole queries, with about this many rows.
constexpr int64_t kRowsOfGroup = 1024;

struct Group {
  Range queries, rows;
  int64_t first_panel;
};

template <class A>
class Matcher {
 public:
  Matcher(const MaxSim& problem, Tile<const A> panels) : problem_(problem), panels_(panels) {}

  void run(const Group& group, int64_t document) {
    const int64_t width = problem_.width, length = problem_.documents.size(document);
    const int64_t lanes = round_up(group.rows.size(), kPanel<A>);
    best_.assign(lanes, -kInfinity<A>);
    positions_.assign(problem_.matches != nullptr ? lanes : 0, 0);
    const Tile<A> products = scratch_.tile(kRows, kPanel<A>);
    for (int64_t first = 0; first < length; first += kRows) {
      const int64_t rows = std::min(kRows, length - first);
      for (int64_t lane = 0; lane < group.rows.size(); lane += kPanel<A>) {
        const int64_t count = std::min(kPanel<A>, round_up(group.rows.size() - lane, kLanes<A>));
        gemm<A>(rows, count, width, {problem_.documents.row<A>(document, first, width), width},
                panels_.from((group.first_panel + lane / kPanel<A>)*width), products, false);
        for (int64_t q = 0; q < count; q += kCount<A>) {
          positions_.empty() ? keep_best<false>(products.from(0, q), first, rows, lane + q)
                             : keep_best<true>(products.from(0, q), first, rows, lane + q);
        }
      }
    }
    const int64_t* offsets = problem_.queries.offsets;
    if (problem_.matches != nullptr) {
      std::copy_n(positions_.begin(), group.rows.size(),
                  problem_.matches + document * offsets[problem_.queries.count] + group.rows.begin);
      return;
    }
    for (int64_t q = group.queries.begin; q < group.queries.end; ++q) {
      const auto own = best_.begin() + (offsets[q] - group.rows.begin);
      static_cast<A*>(problem_.scores)[q * problem_.documents.count + document] =
          std::accumulate(own, own + problem_.queries.size(q), 0.0);
    }
  }

 private:
  // NaN counts as the best.
  template <bool kNotesPositions>
  void keep_best(Tile<const A> products, int64_t first, int64_t rows, int64_t lane) {
    Reals<A> best = reals_at(&best_[lane]);
    if constexpr (kNotesPositions) {
      Indices<A> positions = std::bit_cast<Indices<A>>(reals_at(&positions_[lane]));
      for (int64_t r = 0; r < rows; ++r) {
        const Reals<A> own = reals_at(products.row(r));
        const Indices<A> wins = ~(own <= best) & (best >= -kInfinity<A>);
        best = wins ? own : best;
        positions = wins ? Indices<A>{} + static_cast<Index<A>>(first + r) : positions;
      }
      std::memcpy(&positions_[lane], &positions, sizeof(positions));
    } else {
      Indices<A> are_numbers = Indices<A>{} - 1;
      for (int64_t r = 0; r < rows; ++r) {
        const Reals<A> own = reals_at(products.row(r));
        best = greater(best, own);
        are_numbers &= own >= -kInfinity<A>;
      }
      best = are_numbers ? best : Reals<A>{} + std::numeric_limits<A>::quiet_NaN();
    }
    std::memcpy(&best_[lane], &best, sizeof(best));
  }

  const MaxSim& problem_;
  const Tile<const A> panels_;
  Scratch<A> scratch_;
  std::vector<A> best_;
  std::vector<Index<A>> positions_;
};

template <class A>
void match(const MaxSim& problem) {
  const Sets& queries = problem.queries;
  const int64_t width = problem.width;
  std::vector<Group> groups;
  std::vector<Range> panel_rows;
  for (int64_t first = 0, end = 1; first < queries.count; first = end++) {
    while (end < queries.count &&
           queries.offsets[end + 1] - queries.offsets[first] <= kRowsOfGroup) {
      ++end;
    }
    const Range rows{queries.offsets[first], queries.offsets[end]};
    groups.push_back({{first, end}, rows, std::ssize(panel_rows)});
    for (int64_t row = rows.begin; row < rows.end; row += kPanel<A>) {
      panel_rows.push_back({row, std::min(row + kPanel<A>, rows.end)});
    }
  }
  Scratch<A> scratch;
  const Tile<A> panels = scratch.tile(std::ssize(panel_rows) * width, kPanel<A>);
  parallel_for(std::ssize(panel_rows), 16, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      pack<A>(width, panel_rows[i].size(),
              {queries.row<A>(0, panel_rows[i].begin, width), 1, width}, panels.from(i * width), 1);
    }
  });
  const int64_t documents = problem.documents.count;
  TaskQueue queue;
  for (const Group& group : groups) {
    for (int64_t d = 0; d < documents; ++d) {
      queue.add((problem.documents.size(d) * width + 16) * (group.rows.size() + 16));
    }
  }
  queue.run([&] {
    Matcher<A> matcher(problem, panels);
    queue.drain([&](int64_t task) { matcher.run(groups[task / documents], task % documents); });
  });
}

} // namespace

void maxsim(const MaxSim& problem) {
  with_real_type(problem.dtype, [&]<class A>() { match<A>(problem); });
}

} // namespace jagged::kernels::cpu::CPU_CAPABILITY
