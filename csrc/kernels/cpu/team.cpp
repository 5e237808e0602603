#include "kernels/cpu/team.h"

#include <exception>
#include <span>
#include <thread>
#include <utility>

#ifdef _OPENMP
#include <omp.h>
#endif

namespace jagged::kernels::cpu {
namespace {

template <class Condition>
void wait_until(const Condition& holds) {
  constexpr int kPatience = 256; // Beyond it, another thread may need the core more.
  for (int turns = 0; !holds(); turns = std::min(turns + 1, kPatience)) {
    if (turns == kPatience) {
      std::this_thread::yield();
    }
#ifdef JAGGED_X86
    __builtin_ia32_pause();
#endif
  }
}

// One thread's share of a loop. The leader takes it back if that thread is late.
struct alignas(64) Share {
  enum class State : uint8_t { None, Offered, Taken, Dismissed };

  std::atomic<State> state = State::None;
  int64_t begin = 0, end = 0;
  RangeBody body;
  std::exception_ptr error;

  void run_if_offered() {
    if (State seen = State::Offered; state.compare_exchange_strong(seen, State::Taken)) {
      try {
        body(begin, end);
      } catch (...) {
        error = std::current_exception();
      }
      state.store(State::None, std::memory_order_release);
    }
  }

  void serve() {
    while (state != State::Dismissed) {
      wait_until([&] { return state == State::Offered || state == State::Dismissed; });
      run_if_offered();
    }
  }
};

thread_local std::span<Share> team;

} // namespace

void with_team(c10::function_ref<void()> work) {
  std::vector<Share> shares(team.empty() ? thread_count() : 1);
  if (shares.size() == 1) {
    return work();
  }
  std::exception_ptr error;
  const auto take_part = [&](size_t thread, size_t threads) {
    if (thread > 0) {
      return thread < shares.size() ? shares[thread].serve() : void();
    }
    team = threads > 1 ? std::span(shares).first(std::min(threads, shares.size())) : team;
    try {
      work();
    } catch (...) {
      error = std::current_exception();
    }
    team = {};
    for (Share& share : shares) {
      share.state = Share::State::Dismissed;
    }
  };
#ifdef _OPENMP
#pragma omp parallel
  take_part(omp_get_thread_num(), omp_get_num_threads());
#else
  take_part(0, 1);
#endif
  if (error) {
    std::rethrow_exception(error);
  }
}

int64_t team_size() {
  return std::ssize(team);
}

void share_with_team(int64_t count, int64_t grain, RangeBody body) {
  const std::span<Share> all = std::exchange(team, {});
  const auto shares = all.first(std::clamp<int64_t>(ceil_div(count, grain), 0, std::ssize(all)));
  for (int64_t i = 0; Share& share : shares) {
    share.begin = count * i / std::ssize(shares);
    share.end = count * ++i / std::ssize(shares);
    share.body = body;
    share.state.store(Share::State::Offered, std::memory_order_release);
  }
  std::ranges::for_each(shares, &Share::run_if_offered);
  std::exception_ptr error;
  for (Share& share : shares) {
    wait_until([&] { return share.state == Share::State::None; });
    error = share.error ? std::exchange(share.error, nullptr) : error;
  }
  team = all;
  if (error) {
    std::rethrow_exception(error);
  }
}

} // namespace jagged::kernels::cpu
