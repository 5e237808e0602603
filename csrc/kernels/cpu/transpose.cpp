#include "kernels/cpu/transpose.h"

#include "kernels/cpu/parallel.h"

#include <cstring>

namespace jagged::kernels::cpu {
namespace {

constexpr int64_t kSide = 64, kLine = 64;

// The strips of columns that begin among these cells of the result.
template <class Bytes>
void transpose_part(const Transposition& all, Bytes bytes, int64_t i, Range part) {
  const int64_t rows = all.rows[i + 1] - all.rows[i];
  const int64_t columns = all.columns[i + 1] - all.columns[i];
  const auto* from = static_cast<const std::byte*>(all.from) + all.cells[i] * bytes;
  auto* __restrict to = static_cast<std::byte*>(all.to) + all.cells[i] * bytes;
  const int64_t end = ceil_div(part.end, rows);
  for (int64_t left = ceil_div(part.begin, rows); left < end; left += kSide) {
    const int64_t right = std::min(left + kSide, end);
    for (int64_t top = 0; top < rows; top += kSide) {
      const int64_t bottom = std::min(top + kSide, rows);
      // The processor does not foresee steps as long as a row.
      for (int64_t r = bottom; r < std::min(bottom + kSide, rows); ++r) {
        for (int64_t byte = left * bytes; byte < right * bytes; byte += kLine) {
          __builtin_prefetch(from + r * columns * bytes + byte, 0, 2);
        }
      }
      for (int64_t c = left; c < right; ++c) {
        for (int64_t r = top; r < bottom; ++r) {
          std::memcpy(to + (c * rows + r) * bytes, from + (r * columns + c) * bytes, bytes);
        }
      }
    }
  }
}

} // namespace

void transpose(const Transposition& all) {
  const auto run = [&](auto bytes) {
    parallel_rows({all.cells, all.count}, ceil_div(4 * kGrain, bytes),
                  [&](int64_t i, int64_t begin, int64_t end) {
                    if (begin < end) {
                      transpose_part(all, bytes, i, {begin - all.cells[i], end - all.cells[i]});
                    }
                  });
  };
  switch (all.bytes_of_cell) {
    case 1:
      return run(std::integral_constant<int64_t, 1>{});
    case 4:
      return run(std::integral_constant<int64_t, 4>{});
    case 8:
      return run(std::integral_constant<int64_t, 8>{});
    default:
      return run(all.bytes_of_cell);
  }
}

} // namespace jagged::kernels::cpu
