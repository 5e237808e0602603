// Grouped matmul: one product for each sequence and head, each with its own sizes.
#include "kernels/cpu/parallel.h"
#include "kernels/cpu/simd/entries.h"
#include "kernels/cpu/simd/tiles.h"

namespace jagged::kernels::cpu::CPU_CAPABILITY {
namespace {

// A task is a block of c. A slice of b, kDepth by kColumns, stays in cache for all of its rows.
constexpr int64_t kRows = 192;
constexpr int64_t kColumns = 64;
constexpr int64_t kDepth = 128;

struct Task {
  int64_t sequence, row, column;
};

template <class T>
Tile<T> tile_of(const Matrices& all, int64_t sequence, int64_t head, int64_t rows,
                int64_t columns) {
  const auto [start, row_stride, column_stride] = all.place(sequence, rows, columns);
  return {static_cast<T*>(all.data) + start + head * all.head_stride, row_stride, column_stride};
}

template <class T>
class Worker {
  using A = Acc<T>;

 public:
  explicit Worker(const GroupedMatmul& problem) : problem_(problem) {}

  void run(const Task& task, int64_t head) {
    const int64_t i = task.sequence;
    const int64_t m = problem_.m.of(i);
    const int64_t n = problem_.n.of(i);
    const int64_t k = problem_.k.of(i);
    multiply(std::min(kRows, m - task.row), std::min(kColumns, n - task.column), k,
             tile_of<const T>(problem_.a, i, head, m, k).from(task.row),
             tile_of<const T>(problem_.b, i, head, k, n).from(0, task.column),
             tile_of<T>(problem_.c, i, head, m, n).from(task.row, task.column));
  }

 private:
  void multiply(int64_t m, int64_t n, int64_t k, Tile<const T> a, Tile<const T> b, Tile<T> c) {
    if (n == 1 && a.column_stride == 1 && k >= kLanes<T>) {
      return dot_products(m, k, a, b, c);
    }
    // Partial vectors are slow to store, so those sums are gathered in scratch, as half types' are.
    const bool direct = !kIsHalf<T> && n % kLanes<T> == 0;
    const bool copy_b = !direct || b.column_stride != 1 || (m > 48 && b.row_stride > 2 * kColumns);
    const Tile<A> sums =
        direct ? Tile<A>{reinterpret_cast<A*>(c.data), c.row_stride} : c_.tile(m, n);
    for (int64_t done = 0; done < std::max<int64_t>(k, 1); done += kDepth) {
      const int64_t depth = std::min(kDepth, k - done);
      const Tile<const A> left =
          a.column_stride == 1
              ? readable(m, depth, a.from(0, done), a_, false)
              : readable(depth, m, a.transposed().from(done), a_, false).transposed();
      gemm<A>(m, round_up(n, kLanes<T>), depth, left, readable(depth, n, b.from(done), b_, copy_b),
              sums, done > 0);
    }
    if (!direct) {
      unpack<T>(m, n, sums, c);
    }
  }

  // A matrix times a vector would use one lane in gemm. Here the lanes run along k.
  void dot_products(int64_t m, int64_t k, Tile<const T> a, Tile<const T> b, Tile<T> c) {
    const A* vector = pack(1, k, b.transposed(), b_).data;
    for (int64_t r = 0; r < m; ++r) {
      const T* row = a.row(r);
      std::array<Vec<T>, 2> sums{Vec<T>(0), Vec<T>(0)};
      int64_t i = 0;
      for (; i + 2 * kLanes<T> <= k; i += 2 * kLanes<T>) {
        unroll<2>([&](auto s) {
          sums[s] = at::vec::fmadd(fetch(row + i + s * kLanes<T>),
                                   fetch(vector + i + s * kLanes<T>), sums[s]);
        });
      }
      for (; i < k; i += kLanes<T>) {
        sums[0] =
            at::vec::fmadd(fetch(row + i, std::min(kLanes<T>, k - i)), fetch(vector + i), sums[0]);
      }
      *c.row(r) = at::vec::vec_reduce_all<A>(std::plus{}, sums[0] + sums[1]);
    }
  }

  const GroupedMatmul& problem_;
  Scratch<A> a_, b_, c_;
};

} // namespace

void matmul(const GroupedMatmul& problem) {
  std::vector<Task> tasks;
  TaskQueue queue;
  for (int64_t i = 0; i < problem.batch; ++i) {
    const int64_t m = problem.m.of(i);
    const int64_t n = problem.n.of(i);
    for (int64_t row = 0; row < m; row += kRows) {
      for (int64_t column = 0; column < n; column += kColumns) {
        tasks.push_back({i, row, column});
        for (int64_t head = 0; head < problem.heads; ++head) {
          queue.add(std::min(kRows, m - row) * std::min(kColumns, round_up(n - column, 8)) *
                    (problem.k.of(i) + 8));
        }
      }
    }
  }
  Types::floating(problem.dtype, [&]<class T>() {
    queue.run([&] {
      Worker<T> worker(problem);
      queue.drain(
          [&](int64_t task) { worker.run(tasks[task / problem.heads], task % problem.heads); });
    });
  });
}

} // namespace jagged::kernels::cpu::CPU_CAPABILITY
