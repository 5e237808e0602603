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
  // Sequences up to this long keep their order. Where they are many, the hardware can follow them.
  static constexpr int64_t kTiny = 8;

  // A loop works on a copy, which stays in a register, and hands it back afterwards. The last
  // address is asked for again and again, so it is one that no other thread uses.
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
    cursor.next = addresses_.data();
    end_at(0);
  }

  // Rows beyond the capacity are left out: they would be gone from the cache before their turn.
  template <class T>
  void add(Tile<const T> rows, int64_t count, int64_t width) {
    const int64_t parts = ceil_div(width * int64_t{sizeof(T)}, kBytes);
    int64_t last = cursor.last - addresses_.data();
    if (last + count * parts >= kCapacity) {
      count = (kCapacity - 1 - last) / parts;
    }
    for (int64_t part = 0; part < parts; ++part, last += count) {
      const char* address = reinterpret_cast<const char*>(rows.data) + part * kBytes;
      for (int64_t r = 0; r < count; ++r, address += rows.row_stride * sizeof(T)) {
        addresses_[last + r] = address;
      }
    }
    end_at(last);
  }

  Cursor cursor{};

 private:
  static constexpr int64_t kCapacity = 2048;

  void end_at(int64_t last) {
    addresses_[last] = reinterpret_cast<const char*>(this);
    cursor.last = &addresses_[last];
  }

  std::array<const char*, kCapacity> addresses_;
};

// The sequences, roughly from the longest to the shortest. In that order each task lasts long
// enough to fetch the next, and the branches of its loops go as the last task's did.
inline std::vector<int64_t> longest_first(const int64_t* offsets, int64_t batch) {
  constexpr int64_t kClasses = 64, kStep = 4;
  const auto class_of = [&](int64_t i) {
    const int64_t length = std::max(offsets[i + 1] - offsets[i], Lookahead::kTiny);
    return std::max<int64_t>(kClasses - ceil_div(length, kStep), 0);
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
