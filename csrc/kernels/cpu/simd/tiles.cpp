#include "kernels/cpu/simd/tiles.h"

namespace jagged::kernels::cpu::CPU_CAPABILITY {
namespace {

// The block of c that stays in registers: 12 of 16, or 24 of 32.
constexpr int kRows = 6;
constexpr int kVectors = kVectorRegisters / 8;

template <class A>
struct Panel {
  int64_t m, k;
  Tile<const A> a, b;
  Tile<A> c;
  bool accumulate;
  int64_t last_lanes;
};

// R rows by N vectors of c. Elements of a are broadcast, so its strides are free.
template <class A, int R, int N, bool kPartial>
C10_ALWAYS_INLINE void block(const Panel<A>& panel, int64_t first_row) {
  const int64_t lanes = panel.last_lanes;
  const int64_t a_row = panel.a.row_stride;
  const int64_t a_step = panel.a.column_stride;
  const int64_t b_step = panel.b.row_stride;
  const Tile<A> c = panel.c.from(first_row);
  const auto read = [lanes](const A* row, auto n) C10_ALWAYS_INLINE_ATTRIBUTE {
    return kPartial && n == N - 1 ? fetch(row + n * kLanes<A>, lanes) : fetch(row + n * kLanes<A>);
  };

  std::array<Vec<A>, size_t{R} * N> sums;
  unroll<R * N>([&](auto i) C10_ALWAYS_INLINE_ATTRIBUTE { sums[i] = Vec<A>(0); });
  const A* a = panel.a.row(first_row);
  const A* b = panel.b.data;
#pragma GCC unroll 2
  for (int64_t step = panel.k; step > 0; --step, a += a_step, b += b_step) {
    std::array<Vec<A>, N> right;
    unroll<N>([&](auto n) C10_ALWAYS_INLINE_ATTRIBUTE { right[n] = read(b, n); });
    unroll<R>([&](auto r) C10_ALWAYS_INLINE_ATTRIBUTE {
      const Vec<A> left(a[r * a_row]);
      unroll<N>([&](auto n) C10_ALWAYS_INLINE_ATTRIBUTE {
        sums[r * N + n] = at::vec::fmadd(left, right[n], sums[r * N + n]);
      });
    });
  }
  if (panel.accumulate) {
    unroll<R * N>(
        [&](auto i) C10_ALWAYS_INLINE_ATTRIBUTE { sums[i] = sums[i] + read(c.row(i / N), i % N); });
  }
  unroll<R * N>([&](auto i) C10_ALWAYS_INLINE_ATTRIBUTE {
    store(c.row(i / N) + i % N * kLanes<A>, sums[i],
          kPartial && i % N == N - 1 ? lanes : kLanes<A>);
  });
}

template <class A, int N, bool kPartial>
void multiply_panel(const Panel<A>& panel) {
  // Few rows leave the multipliers waiting, so 7 or 8 rows go as 4 and 3 or 4, not 6 and 1 or 2.
  int64_t row = 0;
  for (; panel.m - row == kRows || panel.m - row > kRows + 2; row += kRows) {
    block<A, kRows, N, kPartial>(panel, row);
  }
  while (row < panel.m) {
    const int64_t count = panel.m - row > kRows ? 4 : panel.m - row;
    unroll<kRows - 1>([&](auto i) C10_ALWAYS_INLINE_ATTRIBUTE {
      if (count == i + 1) {
        block<A, i + 1, N, kPartial>(panel, row);
      }
    });
    row += count;
  }
}

// Copies a source whose columns are not adjacent.
template <class T>
void gather(int64_t rows, int64_t columns, Tile<const T> source, Tile<Acc<T>> target,
            Acc<T> scale) {
  using A = Acc<T>;
  constexpr int kSide = kLanes<T>;
  const int64_t square_rows = source.row_stride == 1 ? rows / kSide * kSide : 0;
  for (int64_t c = 0; c < columns; c += kSide) {
    const int64_t count = std::min<int64_t>(kSide, columns - c);
    for (int64_t r = 0; r < square_rows; r += kSide) {
      alignas(64) std::array<A, size_t{kSide} * kSide> square;
      unroll<kSide>([&](auto i) C10_ALWAYS_INLINE_ATTRIBUTE {
        store(&square[i * kSide],
              i < count ? fetch(source.from(r, c + i).data) * Vec<T>(scale) : Vec<T>(0));
      });
      at::vec::transpose_mxn<A, kSide, kSide>(square.data(), kSide, target.row(r) + c,
                                              target.row_stride);
    }
    for (int64_t r = square_rows; r < rows; ++r) {
      store(target.row(r) + c, Vec<T>(0));
      for (int64_t i = c; i < c + count; ++i) {
        target.row(r)[i] = static_cast<A>(*source.from(r, i).data) * scale;
      }
    }
  }
}

} // namespace

template <class A>
void gemm(int64_t m, int64_t n, int64_t k, Tile<const A> a, Tile<const A> b, Tile<A> c,
          bool accumulate) {
  constexpr int64_t kWidth = kVectors * kLanes<A>;
  Panel<A> panel{m, k, a, b, c, accumulate, n % kLanes<A>};
  for (; n >= kWidth; n -= kWidth, panel.b.data += kWidth, panel.c.data += kWidth) {
    multiply_panel<A, kVectors, false>(panel);
  }
  const int64_t vectors = (n + kLanes<A> - 1) / kLanes<A>;
  unroll<kVectors>([&](auto i) {
    if (vectors == i + 1) {
      (panel.last_lanes == 0 ? multiply_panel<A, i + 1, false>
                             : multiply_panel<A, i + 1, true>)(panel);
    }
  });
}

template <class T>
void pack(int64_t rows, int64_t columns, Tile<const T> source, Tile<Acc<T>> target, Acc<T> scale) {
  if (source.column_stride != 1 && columns > 1) {
    return gather(rows, columns, source, target, scale);
  }
  for (int64_t r = 0; r < rows; ++r) {
    int64_t c = 0;
    for (; c + kLanes<T> <= columns; c += kLanes<T>) {
      store(target.row(r) + c, fetch(source.row(r) + c) * Vec<T>(scale));
    }
    if (c < columns) {
      store(target.row(r) + c, fetch(source.row(r) + c, columns - c) * Vec<T>(scale));
    }
  }
}

template void gemm(int64_t, int64_t, int64_t, Tile<const float>, Tile<const float>, Tile<float>,
                   bool);
template void gemm(int64_t, int64_t, int64_t, Tile<const double>, Tile<const double>, Tile<double>,
                   bool);
template void pack(int64_t, int64_t, Tile<const float>, Tile<float>, float);
template void pack(int64_t, int64_t, Tile<const double>, Tile<double>, double);
template void pack(int64_t, int64_t, Tile<const c10::BFloat16>, Tile<float>, float);
template void pack(int64_t, int64_t, Tile<const c10::Half>, Tile<float>, float);

} // namespace jagged::kernels::cpu::CPU_CAPABILITY
