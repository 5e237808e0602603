#include "kernels/cpu/team.h"

#include <gtest/gtest.h>

#include <stdexcept>
#include <thread>

namespace jagged::kernels::cpu {
namespace {

// Loops of many sizes, each with another inside.
void expect_each_index_once() {
  for (int64_t count = 0; count < 200; ++count) {
    std::vector<int> visits(count);
    parallel_for(count, count % 7, [&](int64_t begin, int64_t end) {
      parallel_for(end - begin, 1, [&](int64_t first, int64_t last) {
        std::for_each(&visits[begin] + first, &visits[begin] + last, [](int& n) { ++n; });
      });
    });
    EXPECT_EQ(std::ranges::count(visits, 1), count);
  }
}

TEST(Team, HasAllThreadsAndRunsEachIndexOnce) {
  const int64_t threads = thread_count();
  with_team([&] {
    EXPECT_EQ(thread_count(), threads);
    expect_each_index_once();
    with_team(expect_each_index_once);
  });
}

TEST(Team, SeveralRunAtOnce) {
  std::vector<std::thread> callers(4);
  std::ranges::generate(callers,
                        [] { return std::thread([] { with_team(expect_each_index_once); }); });
  std::ranges::for_each(callers, &std::thread::join);
}

TEST(Team, AnErrorInAnyShareReachesTheCaller) {
  const auto fail = [] {
    parallel_for(100, 1, [](int64_t, int64_t end) {
      if (end == 100) {
        throw std::range_error("the last share");
      }
    });
  };
  EXPECT_THROW(with_team(fail), std::range_error);
  EXPECT_EQ(team_size(), 0);
}

} // namespace
} // namespace jagged::kernels::cpu
