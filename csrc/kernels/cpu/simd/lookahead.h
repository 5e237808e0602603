// Asks for the memory of the next task, a little at a time, from the inner loops of this one.
//
// The rows of one attention head lie too far apart for the hardware to fetch ahead. Asking for many
// at once would stall the core as reading them does.
#pragma once

#include "kernels/cpu/simd/tiles.h"

#include <numeric>
#include <vector>

namespace jagged::kernels::cpu::CPU_CAPABILITY {

class Lookahead {
 public:
  // Each request is for two cache lines.
  static constexpr int64_t kBytes = 128;

  // A loop works on a copy, which stays in a register, and hands it back afterwards.
  struct Cursor {
    const char* const* next;
    const char* const* last;

    C10_ALWAYS_INLINE void step() {
      __builtin_prefetch(*next, 0, 2);
      __builtin_prefetch(*next + kBytes / 2, 0, 2);
      next += next != last ? 1 : 0;
    }
  };

  Lookahead() { clear(); }
  Lookahead(const Lookahead&) = delete;
  Lookahead& operator=(const Lookahead&) = delete;

  void clear() {
    addresses_[0] = reinterpret_cast<const char*>(this);
    cursor = {addresses_.data(), addresses_.data()};
  }

  // Rows beyond the capacity are left out: they would be gone from the cache before their turn.
  template <class T>
  void add(Tile<const T> rows, int64_t count, int64_t width) {
    const int64_t parts = ceil_div(width * int64_t{sizeof(T)}, kBytes);
    int64_t last = cursor.last - addresses_.data();
    count = std::min(count, (kCapacity - 1 - last) / std::max<int64_t>(parts, 1));
    for (int64_t part = 0; part < parts; ++part, last += count) {
      const char* address = reinterpret_cast<const char*>(rows.data) + part * kBytes;
      for (int64_t r = 1; r <= count; ++r, address += rows.row_stride * sizeof(T)) {
        addresses_[last + r] = address;
      }
    }
    cursor.last = &addresses_[last];
  }

  Cursor cursor{};

 private:
  static constexpr int64_t kCapacity = 2048;
  std::array<const char*, kCapacity> addresses_;
};

// The sequences, roughly from the longest to the shortest. In that order each task lasts long
// enough to fetch the next, and the branches of its loops go as the last task's did.
inline std::vector<int64_t> longest_first(const int64_t* offsets, int64_t batch) {
  constexpr int64_t kClasses = 64, kStep = 4;
  const auto class_of = [&](int64_t i) {
    return std::max<int64_t>(kClasses - 1 - ceil_div(offsets[i + 1] - offsets[i], kStep), 0);
  };
  std::array<int64_t, kClasses> places{};
  for (int64_t i = 0; i < batch; ++i) {
    ++places[class_of(i)];
  }
  std::exclusive_scan(places.begin(), places.end(), places.begin(), int64_t{0});
  std::vector<int64_t> order(batch);
  for (int64_t i = 0; i < batch; ++i) {
    order[places[class_of(i)]++] = i;
  }
  return order;
}

} // namespace jagged::kernels::cpu::CPU_CAPABILITY
