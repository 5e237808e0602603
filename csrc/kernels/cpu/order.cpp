// Sorting each column of each sequence.
#include "kernels/cpu/dtypes.h"
#include "kernels/cpu/kernels.h"
#include "kernels/cpu/parallel.h"

#include <array>
#include <bit>
#include <cmath>
#include <limits>
#include <numeric>

namespace jagged::kernels::cpu {
namespace {

template <class T>
using Key = std::conditional_t<sizeof(Acc<T>) == 4, uint32_t, uint64_t>;

// An unsigned integer that orders as `value` does, with -0 equal to 0 and NaN last.
template <class T>
Key<T> key_of(T value) {
  constexpr Key<T> kSign = Key<T>{1} << (8 * sizeof(Key<T>) - 1);
  if constexpr (std::is_integral_v<T>) {
    return static_cast<Key<T>>(value) ^ kSign;
  } else {
    const Acc<T> number = static_cast<Acc<T>>(value) + 0;
    const auto bits = std::bit_cast<Key<T>>(number);
    const Key<T> key = (bits & kSign) != 0 ? ~bits : bits | kSign;
    return std::isnan(number) ? std::numeric_limits<Key<T>>::max() : key;
  }
}

// Sorts the positions of `keys`, choosing the method by their number.
template <class K>
class Sorter {
 public:
  std::vector<K> keys;

  // The first `keep` positions are valid until the next call.
  const int64_t* sort(int64_t keep) {
    const auto count = static_cast<int64_t>(keys.size());
    order_.resize(count);
    if (keep <= kFew && count > 4 * keep) {
      select(keep);
    } else if (count <= kShort) {
      rank();
    } else {
      radix();
    }
    return order_.data();
  }

 private:
  static constexpr int64_t kFew = 32;
  static constexpr int64_t kShort = 128;

  // Insertion into the best so far. Most keys fail the first comparison.
  void select(int64_t keep) {
    int64_t held = 0;
    for (int64_t i = 0; keep > 0 && i < std::ssize(keys); ++i) {
      if (held < keep || keys[i] < keys[order_[keep - 1]]) {
        held = std::min(held + 1, keep);
        int64_t slot = held - 1;
        for (; slot > 0 && keys[i] < keys[order_[slot - 1]]; --slot) {
          order_[slot] = order_[slot - 1];
        }
        order_[slot] = i;
      }
    }
  }

  // Counts the keys ahead of each. Quadratic, but it vectorises and has no branch to mispredict.
  void rank() {
    const int count = static_cast<int>(keys.size());
    for (int i = 0; i < count; ++i) {
      const K key = keys[i];
      int ahead = 0;
      for (int k = 0; k < i; ++k) {
        ahead += keys[k] <= key;
      }
      for (int k = i + 1; k < count; ++k) {
        ahead += keys[k] < key;
      }
      order_[ahead] = i;
    }
  }

  void radix() {
    const size_t count = keys.size();
    std::iota(order_.begin(), order_.end(), 0);
    spare_keys_.resize(count);
    spare_order_.resize(count);
    for (size_t shift = 0; shift < 8 * sizeof(K); shift += 8) {
      const auto digit = [&](K key) { return (key >> shift) & 255; };
      std::array<size_t, 256> slots{};
      for (const K key : keys) {
        ++slots[digit(key)];
      }
      if (slots[digit(keys[0])] == count) {
        continue;
      }
      std::exclusive_scan(slots.begin(), slots.end(), slots.begin(), size_t{0});
      for (size_t i = 0; i < count; ++i) {
        const size_t slot = slots[digit(keys[i])]++;
        spare_keys_[slot] = keys[i];
        spare_order_[slot] = order_[i];
      }
      keys.swap(spare_keys_);
      order_.swap(spare_order_);
    }
  }

  std::vector<K> spare_keys_;
  std::vector<int64_t> order_, spare_order_;
};

} // namespace

void argsort(const Rows& rows, bool descending, int64_t keep, const void* x, int64_t* positions) {
  constexpr int64_t kColumns = 8; // a cache line of positions
  constexpr int64_t kCostOfKey = 128;
  const int64_t width = rows.width;
  const int64_t groups = (width + kColumns - 1) / kColumns;
  TaskQueue queue;
  for (int64_t task = 0; task < rows.batch * groups; ++task) {
    queue.add(rows.length(task / groups) * std::min(width, kColumns) * kCostOfKey);
  }
  with_any_type(rows.dtype, [&]<class T>() {
    const Key<T> flip = descending ? ~Key<T>{0} : 0;
    queue.run([&] {
      Sorter<Key<T>> sorter;
      queue.drain([&](int64_t task) {
        const int64_t i = task / groups;
        const int64_t first = task % groups * kColumns;
        const int64_t length = rows.length(i);
        const int64_t kept = keep < 0 ? length : keep;
        const T* in = static_cast<const T*>(x) + rows.offsets[i] * width;
        int64_t* out = positions + (keep < 0 ? rows.offsets[i] : i * keep) * width;
        sorter.keys.resize(length);
        for (int64_t column = first; column < std::min(width, first + kColumns); ++column) {
          for (int64_t row = 0; row < length; ++row) {
            sorter.keys[row] = key_of(in[row * width + column]) ^ flip;
          }
          const int64_t* order = sorter.sort(kept);
          for (int64_t row = 0; row < kept; ++row) {
            out[row * width + column] = order[row];
          }
        }
      });
    });
  });
}

} // namespace jagged::kernels::cpu
