// Grouped matmul: one product for each sequence and head, each with its own sizes.
//
// A block makes a square of c. Ragged rows of c are shared out as chunks. Where only the depth is
// ragged, that is cut into chunks instead, and a second pass adds up their squares.
#include "kernels/cuda/chunks.cuh"

namespace jagged::kernels::cuda {
namespace {

constexpr int kSide = 64;
constexpr int kDepth = 16;
constexpr int kTeam = 16; // threads along each side of the square
constexpr int kEach = kSide / kTeam;
static_assert(kTeam * kTeam == kThreads);

struct Plan {
  GroupedMatmul problem;
  Chunks chunks;
  int64_t down, across; // squares of a chunk that get a block of their own

  constexpr bool splits_depth() const { return problem.m.offsets == nullptr; }
  constexpr int64_t tasks() const { return chunks.slots() * problem.heads * down * across; }
};

template <class T>
struct Matrix {
  T* data;
  int64_t rows, columns, row_stride, column_stride;

  __device__ Matrix transposed() const { return {data, columns, rows, column_stride, row_stride}; }
  __device__ T& at(int64_t row, int64_t column) const {
    return data[row * row_stride + column * column_stride];
  }
};

// -1 for a sequence that does not lie within its rows.
__device__ int64_t size_of(const Extent& extent, int64_t i) {
  if (extent.offsets == nullptr) {
    return extent.size;
  }
  const Range rows = rows_of(extent.offsets, extent.size, i);
  return rows.begin == extent.offsets[i] ? rows.size() : -1;
}

__device__ bool is_within(const GroupedMatmul& problem, const Matrices& all, int64_t i,
                          int64_t cells) {
  const bool is_pairs =
      all.row_stride == Matrices::kRagged || all.column_stride == Matrices::kRagged;
  return !is_pairs || (all.starts[i] >= 0 && all.starts[i] <= problem.cells - cells);
}

template <class T>
__device__ Matrix<T> matrix_of(const Matrices& all, int64_t i, int64_t head, int64_t rows,
                               int64_t columns) {
  const Matrices::Place place = all.place(i, rows, columns);
  return {static_cast<T*>(all.data) + place.start + head * all.head_stride, rows, columns,
          place.row_stride, place.column_stride};
}

// Copies a slice of a (depth, side) matrix, with zeros past its edges. Neighbouring threads take
// whichever elements are neighbours in memory.
template <class T>
__device__ void stage(Acc<T> (&slice)[kDepth][kSide + 1], const Matrix<const T>& source,
                      Range depth, int64_t first) {
  const bool along_depth = source.column_stride != 1;
#pragma unroll
  for (int i = 0; i < kDepth * kSide; i += kThreads) {
    const int index = i + static_cast<int>(threadIdx.x);
    const int row = along_depth ? index % kDepth : index / kSide;
    const int column = along_depth ? index / kDepth : index % kSide;
    const bool real = row < depth.size() && first + column < source.columns;
    slice[row][column] =
        real ? static_cast<Acc<T>>(source.at(depth.begin + row, first + column)) : 0;
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads, sizeof(T) == 8 ? 1 : 2)
    matmul_kernel(Plan plan, Pass pass, Acc<T>* partials) {
  using A = Acc<T>;
  __shared__ A left[kDepth][kSide + 1];
  __shared__ A right[kDepth][kSide + 1];
  const GroupedMatmul& problem = plan.problem;
  const int y = static_cast<int>(threadIdx.x) / kTeam;
  const int x = static_cast<int>(threadIdx.x) % kTeam;

  for (int64_t task = blockIdx.x; task < plan.tasks(); task += gridDim.x) {
    const int64_t square = task % (plan.down * plan.across);
    const int64_t head = task / (plan.down * plan.across) % problem.heads;
    const Chunk chunk = plan.chunks[task / (plan.down * plan.across * problem.heads)];
    const int64_t i = chunk.sequence;
    const int64_t m = size_of(problem.m, i);
    const int64_t n = size_of(problem.n, i);
    const int64_t k = size_of(problem.k, i);
    const bool parted = plan.splits_depth() && chunk.count > 1;
    if (!chunk.exists() || m <= 0 || n <= 0 || k < 0 || !is_within(problem, problem.a, i, m * k) ||
        !is_within(problem, problem.c, i, m * n) ||
        (pass == Pass::Merge && (!parted || chunk.index > 0))) {
      continue;
    }
    const auto a = matrix_of<const T>(problem.a, i, head, m, k).transposed();
    const auto b = matrix_of<const T>(problem.b, i, head, k, n);
    const auto c = matrix_of<T>(problem.c, i, head, m, n);
    const auto partial = [&](int64_t index, int64_t row, int64_t column) -> A& {
      return partials[(((chunk.first_partial + index) * problem.heads + head) * m + row) * n +
                      column];
    };
    const int64_t top = plan.splits_depth() ? square / plan.across * kSide : chunk.part.begin;
    const Range depth = pass == Pass::Merge ? Range{0, 0} : parted ? chunk.part : Range{0, k};

    for (int64_t first = square % plan.across * kSide; first < n; first += plan.across * kSide) {
      A sums[kEach][kEach] = {};
      for (int64_t done = depth.begin; done < depth.end; done += kDepth) {
        stage(left, a, {done, depth.end}, top);
        stage(right, b, {done, depth.end}, first);
        __syncthreads();
#pragma unroll 4
        for (int step = 0; step < kDepth; ++step) {
#pragma unroll
          for (int e = 0; e < kEach * kEach; ++e) {
            sums[e / kEach][e % kEach] +=
                left[step][y + e / kEach * kTeam] * right[step][x + e % kEach * kTeam];
          }
        }
        __syncthreads(); // before the slices are overwritten
      }
#pragma unroll
      for (int e = 0; e < kEach * kEach; ++e) {
        const int64_t row = top + (y + e / kEach * kTeam);
        const int64_t column = first + (x + e % kEach * kTeam);
        if (row >= m || column >= n) {
          continue;
        }
        A sum = sums[e / kEach][e % kEach];
#pragma unroll 1
        for (int64_t index = 0; pass == Pass::Merge && index < chunk.count; ++index) {
          sum += partial(index, row, column);
        }
        if (parted && pass == Pass::Chunks) {
          partial(chunk.index, row, column) = sum;
        } else {
          c.at(row, column) = static_cast<T>(sum);
        }
      }
    }
  }
}

Plan plan_for(const GroupedMatmul& problem) {
  const auto rows = [&](const Extent& extent) {
    return Rows{extent.offsets, problem.batch, 1, problem.dtype, extent.size, extent.longest};
  };
  const int64_t across = problem.n.offsets != nullptr
                             ? std::min<int64_t>(ceil_div(problem.n.longest, kSide), 8)
                             : ceil_div(problem.n.size, kSide);
  if (problem.m.offsets != nullptr) {
    return {problem, {rows(problem.m), kSide}, 1, across};
  }
  // Chunks so deep that their squares take less memory than the operands.
  const int64_t depth = std::max<int64_t>(512, 4 * std::min(problem.m.size, problem.n.size));
  return {problem, {rows(problem.k), depth}, ceil_div(problem.m.size, kSide), across};
}

} // namespace

void matmul(const GroupedMatmul& problem) {
  const Plan plan = plan_for(problem);
  const bool merges = plan.splits_depth() && plan.chunks.split();
  Types::floating(problem.dtype, [&]<class T>() {
    const Scratch<Acc<T>> partials(
        merges ? plan.chunks.partials() * problem.heads * problem.m.size * problem.n.size : 0);
    launch(matmul_kernel<T>, plan.tasks(), plan, Pass::Chunks, partials.data());
    if (merges) {
      launch(matmul_kernel<T>, plan.tasks(), plan, Pass::Merge, partials.data());
    }
  });
}

} // namespace jagged::kernels::cuda
