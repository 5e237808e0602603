// Strips let a streaming kernel be written once, for any width and length.
//
// A strip is a part of one sequence that is reduced on its own: a few vectors' worth of columns
// (Columns), or all of a sequence's elements as one column (Run). A kernel hands it lambdas, which
// get a Cursor on one vector at a time.
#pragma once

#include "kernels/cpu/parallel.h"
#include "kernels/cpu/simd/vec.h"

namespace jagged::kernels::cpu::CPU_CAPABILITY {

template <class T>
struct Sum {
  static constexpr Acc<T> kIdentity = 0;
  template <class V>
  C10_ALWAYS_INLINE static V apply(const V& a, const V& b) {
    return a + b;
  }
};

template <class T>
struct Prod {
  static constexpr Acc<T> kIdentity = 1;
  static Vec<T> apply(const Vec<T>& a, const Vec<T>& b) { return a * b; }
};

template <class T>
struct Max {
  static constexpr Acc<T> kIdentity =
      std::is_integral_v<T> ? std::numeric_limits<Acc<T>>::lowest() : -kInfinity<T>;
  static Vec<T> apply(const Vec<T>& a, const Vec<T>& b) { return at::vec::maximum(a, b); }
};

template <class T>
struct Min {
  static constexpr Acc<T> kIdentity =
      std::is_integral_v<T> ? std::numeric_limits<Acc<T>>::max() : kInfinity<T>;
  static Vec<T> apply(const Vec<T>& a, const Vec<T>& b) { return at::vec::minimum(a, b); }
};

// One instruction instead of three, for callers to whom NaN comes by another route.
template <class T>
struct MaxIgnoringNan : Max<T> {
  static Vec<T> apply(const Vec<T>& a, const Vec<T>& b) { return at::vec::clamp_min(a, b); }
};

// N vectors: one value for each column of a strip, or N quantities that are summed in one pass.
template <class V, int N>
struct Vectors {
  std::array<V, N> vectors;

  template <class A>
  C10_ALWAYS_INLINE static Vectors filled(A value) {
    Vectors result;
    unroll<N>([&](auto i) C10_ALWAYS_INLINE_ATTRIBUTE {
      if constexpr (requires { V::filled(value); }) {
        result.vectors[i] = V::filled(value);
      } else {
        result.vectors[i] = V(value);
      }
    });
    return result;
  }

  template <class F>
  C10_ALWAYS_INLINE Vectors map(const F& f) const {
    Vectors result;
    unroll<N>([&](auto i) C10_ALWAYS_INLINE_ATTRIBUTE {
      if constexpr (requires { vectors[i].vectors; }) {
        result.vectors[i] = vectors[i].map(f);
      } else {
        result.vectors[i] = f(vectors[i]);
      }
    });
    return result;
  }

  template <class Op>
  C10_ALWAYS_INLINE void merge(const Vectors& other) {
    unroll<N>([&](auto i) C10_ALWAYS_INLINE_ATTRIBUTE {
      vectors[i] = Op::apply(vectors[i], other.vectors[i]);
    });
  }

  C10_ALWAYS_INLINE Vectors operator+(const Vectors& other) const {
    Vectors result;
    unroll<N>([&](auto i) C10_ALWAYS_INLINE_ATTRIBUTE {
      result.vectors[i] = vectors[i] + other.vectors[i];
    });
    return result;
  }
};

// Vector I of a row of a strip. A partial vector has only `count` lanes.
template <class T, int I, bool kPartial>
struct Cursor {
  int64_t element;
  int64_t count;

  C10_ALWAYS_INLINE Vec<T> read(const T* data) const {
    return kPartial ? fetch(data + element, count) : fetch(data + element);
  }
  C10_ALWAYS_INLINE void write(T* data, const Vec<T>& value) const {
    store(data + element, value, kPartial ? count : kLanes<T>);
  }
  // Asks for the cache line that lies so many elements further on, which need not exist.
  C10_ALWAYS_INLINE void prefetch(const T* data, int64_t ahead) const {
    if constexpr (I * kLanes<T> * sizeof(T) % 64 == 0) {
      __builtin_prefetch(data + element + ahead, 0, 2);
    }
  }
  template <int N>
  C10_ALWAYS_INLINE const Vec<T>& operator[](const Vectors<Vec<T>, N>& values) const {
    return values.vectors[I];
  }
};

// Reductions go in blocks, then groups of blocks, then a tree of groups. That bounds rounding
// error, and fixes the order of operations whichever threads take the groups.
constexpr int64_t kBlockSteps = 64;
constexpr int64_t kGroupSteps = 64 * kBlockSteps;

template <class Op, class State, class Group>
C10_NOINLINE State reduce_groups(int64_t steps, const Group& group) {
  const int64_t count = (steps + kGroupSteps - 1) / kGroupSteps;
  std::vector<State> partial(count);
  parallel_for(count, 1, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      partial[i] = group(i * kGroupSteps, std::min(steps, (i + 1) * kGroupSteps));
    }
  });
  for (int64_t gap = 1; gap < count; gap *= 2) {
    for (int64_t i = 0; i + gap < count; i += 2 * gap) {
      partial[i].template merge<Op>(partial[i + gap]);
    }
  }
  return partial[0];
}

// `rows` rows of N vectors, `stride` elements apart. When kPartial, N is 1 and has `count` lanes.
template <class T, int N, bool kPartial>
struct Columns {
  using PerColumn = Vectors<Vec<T>, N>;

  int64_t first;
  int64_t rows;
  int64_t stride;
  int64_t count;
  int64_t slot;     // of the first column, in a (batch, width) array
  int64_t next = 0; // elements from here to the strip that follows

  int64_t size() const { return rows; }

  template <class F>
  C10_ALWAYS_INLINE void each(const F& f) const {
    const auto visit = [*this, f](int64_t begin, int64_t end) {
      // Copies, which the compiler knows that no store changes.
      const Columns strip = *this;
      const F body = f;
      for (int64_t row = begin; row < end; ++row) {
        unroll<N>([&](auto i) C10_ALWAYS_INLINE_ATTRIBUTE {
          body(strip.at(i, strip.first + row * strip.stride));
        });
      }
    };
    if (rows <= kGroupSteps) {
      visit(0, rows);
    } else {
      parallel_for(rows, kGroupSteps, visit);
    }
  }

  template <template <class> class Op, class F>
  C10_ALWAYS_INLINE auto reduce(const F& f) const {
    using State = Vectors<decltype(f(Cursor<T, 0, kPartial>{})), N>;
    const auto block = [](Columns strip, F body, int64_t row,
                          int64_t end) C10_ALWAYS_INLINE_ATTRIBUTE {
      State total = State::filled(Op<T>::kIdentity);
      for (; row < end; ++row) {
        unroll<N>([&](auto i) C10_ALWAYS_INLINE_ATTRIBUTE {
          total.vectors[i] =
              Op<T>::apply(total.vectors[i], body(strip.at(i, strip.first + row * strip.stride)));
        });
      }
      return total;
    };
    if (rows <= kBlockSteps) {
      return block(*this, f, 0, rows);
    }
    const auto group = [*this, f, block](int64_t begin, int64_t end) {
      State total = State::filled(Op<T>::kIdentity);
      for (int64_t row = begin; row < end; row += kBlockSteps) {
        total.template merge<Op<T>>(block(*this, f, row, std::min(end, row + kBlockSteps)));
      }
      return total;
    };
    return rows <= kGroupSteps ? group(0, rows) : reduce_groups<Op<T>, State>(rows, group);
  }

  // The same for the data themselves. Reading the last of a few narrow rows again costs less than
  // mispredicting the end of a loop over them.
  template <template <class> class Op>
  C10_ALWAYS_INLINE PerColumn reduce_data(const T* data) const {
    constexpr int kFew = 4;
    if (N > 2 || rows < 1 || rows > kFew) {
      return reduce<Op>([data](auto at) { return at.read(data); });
    }
    const Vec<T> identity(Op<T>::kIdentity);
    PerColumn total = PerColumn::filled(Op<T>::kIdentity);
    unroll<kFew>([&](auto row) C10_ALWAYS_INLINE_ATTRIBUTE {
      const Vec<T> real = Vec<T>(row()) < Vec<T>(static_cast<Acc<T>>(rows));
      const int64_t start = first + std::min<int64_t>(row, rows - 1) * stride;
      unroll<N>([&](auto i) C10_ALWAYS_INLINE_ATTRIBUTE {
        at(i, start).prefetch(data, 4096 / sizeof(T)); // such steps have no stride to follow
        total.vectors[i] =
            Op<T>::apply(total.vectors[i], Vec<T>::blendv(identity, at(i, start).read(data), real));
      });
    });
    return total;
  }

  void write_slot(T* data, const PerColumn& values) const {
    unroll<N>([&](auto i) { at(i, slot).write(data, values.vectors[i]); });
  }

  template <int I>
  C10_ALWAYS_INLINE Cursor<T, I, kPartial> at(std::integral_constant<int, I>,
                                              int64_t row_start) const {
    return {row_start + I * kLanes<T>, count};
  }
};

// `length` adjacent elements that form one column. Its per-column value is in every lane.
template <class T>
struct Run {
  static constexpr int kUnroll = 4;
  static constexpr int64_t kStep = kUnroll * kLanes<T>;

  int64_t first;
  int64_t length;
  int64_t slot;
  static constexpr int64_t next = 0; // the hardware sees runs coming

  int64_t size() const { return length; }

  template <class F>
  C10_ALWAYS_INLINE void each(const F& f) const {
    if (length >= kStep) {
      bulk().each([f](auto at) { f(Cursor<T, 0, false>{at.element, 0}); });
    }
    each_in_tail([&](auto at) { f(at); });
  }

  template <template <class> class Op, class F>
  C10_ALWAYS_INLINE auto reduce(const F& f) const {
    using State = Vectors<decltype(f(Cursor<T, 0, false>{})), 1>;
    State total = State::filled(Op<T>::kIdentity);
    if (length >= kStep) {
      const auto wide = bulk().template reduce<Op>([f](auto at) C10_ALWAYS_INLINE_ATTRIBUTE {
        return f(Cursor<T, 0, false>{at.element, 0});
      });
      unroll<kUnroll>([&](auto i) { total.template merge<Op<T>>({{wide.vectors[i]}}); });
    }
    each_in_tail([&](auto at) C10_ALWAYS_INLINE_ATTRIBUTE {
      const Vec<T> real = Vec<T>::arange(0, 1) < Vec<T>(static_cast<Acc<T>>(at.count));
      total.template merge<Op<T>>(State{{f(at)}}.map([&](const Vec<T>& value) {
        return Vec<T>::blendv(Vec<T>(Op<T>::kIdentity), value, real);
      }));
    });
    return total.map([](const Vec<T>& lanes) C10_ALWAYS_INLINE_ATTRIBUTE {
      return Vec<T>(at::vec::vec_reduce_all<Acc<T>>(
          [](const Vec<T>& a, const Vec<T>& b) { return Op<T>::apply(a, b); }, lanes));
    });
  }

  template <template <class> class Op>
  C10_ALWAYS_INLINE auto reduce_data(const T* data) const {
    return reduce<Op>([data](auto at) { return at.read(data); });
  }

  void write_slot(T* data, const Vectors<Vec<T>, 1>& value) const {
    data[slot] = first_lane(value.vectors[0]);
  }

 private:
  Columns<T, kUnroll, false> bulk() const { return {first, length / kStep, kStep, 0, 0}; }

  template <class F>
  C10_ALWAYS_INLINE void each_in_tail(const F& f) const {
    for (int64_t done = length / kStep * kStep; done < length; done += kLanes<T>) {
      f(Cursor<T, 0, true>{first + done, std::min(kLanes<T>, length - done)});
    }
  }
};

// Calls visit(sequence, its rows, columns) to cover all of `rows`. A sequence that is too
// much for one thread is visited last and alone, where its strips are free to start threads.
template <class Visit>
void share_sequences(const Rows& rows, int64_t column_step, int64_t long_length,
                     const Visit& visit) {
  const int64_t threads = thread_count();
  const bool columns_suffice = threads == 1 || rows.width >= 2 * threads * column_step;
  const int64_t limit = columns_suffice
                            ? std::numeric_limits<int64_t>::max()
                            : std::max(long_length, rows.offsets[rows.batch] / (4 * threads));
  std::atomic<bool> any_long = false;
  // Sequences can be so short that a call for each would cost more than its work.
  const auto visit_up_to = [&](int64_t longest, Range sequences,
                               Range columns) __attribute__((noinline)) {
    const Visit own = visit;
    const int64_t* const offsets = rows.offsets;
    for (int64_t i = sequences.begin; i < sequences.end; ++i) {
      if (const Range part{offsets[i], offsets[i + 1]}; part.size() <= longest) {
        own(i, part, columns);
      } else {
        any_long = true;
      }
    }
  };
  parallel_columns(rows, column_step, kGrain,
                   [&](Range sequences, Range columns) { visit_up_to(limit, sequences, columns); });
  for (int64_t i = 0; any_long && i < rows.batch; ++i) {
    if (rows.length(i) > limit) {
      visit_up_to(rows.length(i), {i, i + 1}, {0, rows.width});
    }
  }
}

// Calls body(run) with all the elements of each sequence.
template <class T, class Body>
void for_each_run(const Rows& rows, const Body& body) {
  const int64_t width = rows.width;
  share_sequences(rows, width, kGroupSteps * Run<T>::kStep / width,
                  [=](int64_t i, Range part, Range) C10_ALWAYS_INLINE_ATTRIBUTE {
                    body(Run<T>{part.begin * width, part.size() * width, i});
                  });
}

// Calls body(strip) on strips of up to kWidest vectors, to cover each column of each sequence.
template <class T, int kWidest, class Body>
void for_each_strip(const Rows& rows, const Body& body) {
  if (rows.width == 1) {
    return for_each_run<T>(rows, body);
  }
  const int64_t width = rows.width;
  share_sequences(
      rows, kWidest * kLanes<T>, kGroupSteps,
      [=](int64_t i, Range part, Range columns) C10_ALWAYS_INLINE_ATTRIBUTE {
        const int64_t first = part.begin * width;
        const int64_t length = part.size();
        const int64_t last = columns.end;
        int64_t column = columns.begin;
        const auto visit = [&]<int N, bool kPartial>() C10_ALWAYS_INLINE_ATTRIBUTE {
          for (; last - column >= (kPartial ? 1 : N * kLanes<T>); column += N * kLanes<T>) {
            const int64_t next =
                column + N * kLanes<T> < width ? N * kLanes<T> : length * width - column;
            body(Columns<T, N, kPartial>{first + column, length, width, last - column,
                                         i * width + column, next});
          }
        };
        visit.template operator()<kWidest, false>();
        if constexpr (kWidest > 4) {
          visit.template operator()<4, false>();
        }
        visit.template operator()<2, false>();
        visit.template operator()<1, false>();
        visit.template operator()<1, true>();
      });
}

} // namespace jagged::kernels::cpu::CPU_CAPABILITY
