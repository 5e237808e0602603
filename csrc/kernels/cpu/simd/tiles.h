// Small matrices in cache: what grouped matmul and attention are built from.
#pragma once

#include "kernels/cpu/simd/vec.h"

#include <memory>
#include <new>

namespace jagged::kernels::cpu::CPU_CAPABILITY {

template <class T>
struct Tile {
  T* data;
  int64_t row_stride;
  int64_t column_stride = 1;

  T* row(int64_t r) const { return data + r * row_stride; }
  Tile from(int64_t r, int64_t column = 0) const {
    return {row(r) + column * column_stride, row_stride, column_stride};
  }
  Tile transposed() const { return {data, column_stride, row_stride}; }
  // NOLINTNEXTLINE(google-explicit-constructor): as a pointer converts to a const one
  operator Tile<const T>() const { return {data, row_stride, column_stride}; }
};

// Uninitialised memory, aligned to a cache line. Growing it discards the contents.
template <class A>
class Scratch {
 public:
  Tile<A> tile(int64_t rows, int64_t columns) {
    const int64_t stride = round_up(columns, kLanes<A>);
    if (rows * stride > capacity_) {
      data_.reset(static_cast<A*>(::operator new(rows * stride * sizeof(A), kAlignment)));
      capacity_ = rows * stride;
    }
    return {data_.get(), stride};
  }

 private:
  static constexpr std::align_val_t kAlignment{64};
  struct Free {
    void operator()(A* data) const { ::operator delete(data, kAlignment); }
  };
  std::unique_ptr<A, Free> data_;
  int64_t capacity_ = 0;
};

// c (m, n) = a (m, k) @ b (k, n), or += when accumulating. b and c have a column stride of 1.
template <class A>
void gemm(int64_t m, int64_t n, int64_t k, Tile<const A> a, Tile<const A> b, Tile<A> c,
          bool accumulate);

// Copies scale * source into scratch, with zeros after each row up to a whole vector.
template <class T>
void pack(int64_t rows, int64_t columns, Tile<const T> source, Tile<Acc<T>> target, Acc<T> scale);

template <class T>
Tile<Acc<T>> pack(int64_t rows, int64_t columns, Tile<const T> source, Scratch<Acc<T>>& scratch,
                  Acc<T> scale = 1) {
  const Tile<Acc<T>> target = scratch.tile(rows, columns);
  pack(rows, columns, source, target, scale);
  return target;
}

// Copies scale * source out of scratch. Both have a column stride of 1.
template <class T>
void unpack(int64_t rows, int64_t columns, Tile<const Acc<T>> source, Tile<T> target,
            Acc<T> scale = 1) {
  for (int64_t r = 0; r < rows; ++r) {
    int64_t c = 0;
    for (; c + kLanes<T> <= columns; c += kLanes<T>) {
      store(target.row(r) + c, fetch(source.row(r) + c) * Vec<T>(scale));
    }
    for (; c < columns; ++c) {
      target.row(r)[c] = source.row(r)[c] * scale;
    }
  }
}

// Writes, or adds, the transpose of `source` to `target`. Both have a column stride of 1.
template <bool kAdds, class A>
void transpose(int64_t rows, int64_t columns, Tile<const A> source, Tile<A> target) {
  constexpr int64_t kSide = kLanes<A>;
  const int64_t whole_rows = rows / kSide * kSide, whole_columns = columns / kSide * kSide;
  for (int64_t r = 0; r < whole_rows; r += kSide) {
    for (int64_t c = 0; c < whole_columns; c += kSide) {
      alignas(64) std::array<A, kSide * kSide> square;
      at::vec::transpose_mxn<A, kSide, kSide>(source.row(r) + c, source.row_stride, square.data(),
                                              kSide);
      unroll<kSide>([&](auto i) C10_ALWAYS_INLINE_ATTRIBUTE {
        A* to = target.row(c + i) + r;
        const Vec<A> part = fetch(&square[i * kSide]);
        store(to, kAdds ? fetch(to) + part : part);
      });
    }
  }
  for (int64_t c = 0; c < columns; ++c) {
    for (int64_t r = c < whole_columns ? whole_rows : 0; r < rows; ++r) {
      target.row(c)[r] = kAdds ? target.row(c)[r] + source.row(r)[c] : source.row(r)[c];
    }
  }
}

// `source` as gemm can read it: in place, unless it needs converting or `copy` is set.
template <class T>
Tile<const Acc<T>> readable(int64_t rows, int64_t columns, Tile<const T> source,
                            Scratch<Acc<T>>& scratch, bool copy) {
  if constexpr (!kIsHalf<T>) {
    if (!copy) {
      return source;
    }
  }
  return pack(rows, columns, source, scratch);
}

// Where a kernel can write `target`'s results: in place, unless `settle` must convert them.
template <class T>
Tile<Acc<T>> writable(int64_t rows, int64_t columns, Tile<T> target, Scratch<Acc<T>>& scratch) {
  if constexpr (kIsHalf<T>) {
    return scratch.tile(rows, columns);
  } else {
    return target;
  }
}

template <class T>
void settle(int64_t rows, int64_t columns, Tile<const Acc<T>> written, Tile<T> target) {
  if constexpr (kIsHalf<T>) {
    unpack<T>(rows, columns, written, target);
  }
}

} // namespace jagged::kernels::cpu::CPU_CAPABILITY
