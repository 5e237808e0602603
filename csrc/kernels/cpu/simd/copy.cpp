// Copies of row ranges.
#include "kernels/cpu/parallel.h"
#include "kernels/cpu/simd/entries.h"
#include "kernels/cpu/simd/vec.h"

#include <array>
#include <cstddef>
#include <cstring>

namespace jagged::kernels::cpu::CPU_CAPABILITY {
namespace {

int64_t copy_grain(const Rows& rows) {
  return 4 * kGrain / rows.width;
}

const std::byte* row_of(const void* data, int64_t row, int64_t width) {
  return static_cast<const std::byte*>(data) + row * width;
}

std::byte* row_of(void* data, int64_t row, int64_t width) {
  return static_cast<std::byte*>(data) + row * width;
}

// For ranges of a few kilobytes memcpy turns to `rep movsb`, which on some CPUs is at half the
// speed of this loop.
void copy_bytes(std::byte* to, const std::byte* from, int64_t size) {
  using Block = char __attribute__((vector_size(kRegisterBytes), aligned(1), may_alias));
  constexpr int64_t kStep = 2 * sizeof(Block);
  if (size < kStep) {
    std::memcpy(to, from, size);
    return;
  }
  const auto step = [&](int64_t at) {
    for (int i = 0; i < 2; ++i) {
      reinterpret_cast<Block*>(to + at)[i] = reinterpret_cast<const Block*>(from + at)[i];
    }
  };
  for (int64_t at = 0; at < size - kStep; at += kStep) {
    step(at);
  }
  step(size - kStep);
}

void fill_bytes(std::byte* to, const Filler& filler, int64_t size) {
  if (filler == Filler{}) {
    std::memset(to, 0, size);
    return;
  }
  const Filler held = filler;
  const int64_t whole = size / std::ssize(held) * std::ssize(held);
  for (int64_t at = 0; at < whole; at += std::ssize(held)) {
    std::memcpy(to + at, held.data(), held.size());
  }
  std::memcpy(to + whole, filler.data(), size - whole);
}

template <size_t kBytes>
void repeat_small(std::byte* out, const std::byte* row, int64_t count) {
  std::array<std::byte, kBytes> held{};
  std::memcpy(held.data(), row, kBytes);
  for (int64_t i = 0; i < count; ++i) {
    std::memcpy(out + i * kBytes, held.data(), kBytes);
  }
}

void repeat_row(std::byte* out, const std::byte* row, int64_t width, int64_t count) {
  switch (width) {
    case 1:
      return repeat_small<1>(out, row, count);
    case 2:
      return repeat_small<2>(out, row, count);
    case 4:
      return repeat_small<4>(out, row, count);
    case 8:
      return repeat_small<8>(out, row, count);
    default:
      break;
  }
  // Short rows are doubled until a copy is long enough to pay for its call.
  constexpr int64_t kLongCopy = 2048;
  const int64_t total = width * count;
  int64_t block = std::min(width, total);
  copy_bytes(out, row, block);
  for (int64_t done = block; done < total;) {
    const int64_t size = std::min(block, total - done);
    copy_bytes(out + done, out, size);
    done += size;
    block = block < kLongCopy ? done : block;
  }
}

} // namespace

void take_ranges(const Rows& rows, const Ranges& ranges, const void* source, void* out) {
  const int64_t width = rows.width;
  parallel_rows(rows, copy_grain(rows), [&](int64_t i, int64_t begin, int64_t end) {
    if (begin < end) {
      const int64_t from = ranges.starts[i] + begin - rows.offsets[i];
      copy_bytes(row_of(out, begin, width), row_of(source, from, width), (end - begin) * width);
    }
  });
}

void put_ranges(const Rows& rows, const Ranges& ranges, const void* x, const Filler& filler,
                void* out) {
  const int64_t width = rows.width;
  const int64_t* starts = ranges.starts;
  parallel_for(ranges.total, copy_grain(rows), [&](int64_t row, int64_t end) {
    const auto fill_to = [&](int64_t stop) {
      if (stop > row) {
        fill_bytes(row_of(out, row, width), filler, (stop - row) * width);
      }
      row = std::max(row, stop);
    };
    const auto range_end = [&](int64_t i) { return starts[i] + rows.length(i); };
    for (int64_t i = first_at(rows.batch, row + 1, range_end); i < rows.batch && starts[i] < end;
         ++i) {
      fill_to(starts[i]);
      const int64_t count = std::min(range_end(i), end) - row;
      if (count > 0) {
        const int64_t from = rows.offsets[i] + row - starts[i];
        copy_bytes(row_of(out, row, width), row_of(x, from, width), count * width);
        row += count;
      }
    }
    fill_to(end);
  });
}

void broadcast(const Rows& rows, const void* source, void* out) {
  const int64_t width = rows.width;
  parallel_rows(rows, copy_grain(rows), [&](int64_t i, int64_t begin, int64_t end) {
    repeat_row(row_of(out, begin, width), row_of(source, i, width), width, end - begin);
  });
}

void interleave(const Rows& rows, std::span<const Piece> pieces, void* out) {
  const int64_t width = rows.width;
  parallel_rows(rows, copy_grain(rows), [&](int64_t i, int64_t begin, int64_t end) {
    int64_t start = rows.offsets[i];
    for (const Piece& piece : pieces) {
      const int64_t stop = start + piece.offsets[i + 1] - piece.offsets[i];
      const int64_t first = std::max(start, begin);
      const int64_t count = std::min(stop, end) - first;
      if (count > 0) {
        const int64_t from = piece.offsets[i] + first - start;
        copy_bytes(row_of(out, first, width), row_of(piece.data, from, width), count * width);
      }
      start = stop;
    }
  });
}

} // namespace jagged::kernels::cpu::CPU_CAPABILITY
