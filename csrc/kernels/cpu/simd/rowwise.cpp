#include "kernels/cpu/simd/rowwise.h"

#include "kernels/cpu/parallel.h"

#include <cmath>

namespace jagged::kernels::cpu::CPU_CAPABILITY {

using V = Vec<float>;

void normalise_row(int64_t depth, const float* x, const RowNorm& norm, float* out) {
  const auto size = static_cast<float>(depth);
  V mean(0);
  if (norm.is_centred) {
    along_row(depth, [&](int64_t k, int64_t count) { mean = mean + fetch(x + k, count); });
    mean = V(sum_of_lanes(mean) / size);
  }
  V squares(0);
  along_row(depth, [&](int64_t k, int64_t count) C10_ALWAYS_INLINE_ATTRIBUTE {
    const V distance = V::set(V(0), fetch(x + k, count) - mean, count);
    squares = at::vec::fmadd(distance, distance, squares);
  });
  const V scale(1 / std::sqrt(sum_of_lanes(squares) / size + norm.eps));
  const float* const weight = norm.weight;
  const float* const bias = norm.bias;
  along_row(depth, [&](int64_t k, int64_t count) C10_ALWAYS_INLINE_ATTRIBUTE {
    V y = (fetch(x + k, count) - mean) * scale;
    y = weight != nullptr ? y * fetch(weight + k, count) : y;
    store(out + k, bias != nullptr ? y + fetch(bias + k, count) : y, count);
  });
}

void row_norm(int64_t rows, int64_t depth, const float* x, const RowNorm& norm) {
  parallel_for(rows, kGrain / depth, [&](int64_t begin, int64_t end) {
    for (int64_t r = begin; r < end; ++r) {
      normalise_row(depth, x + r * depth, norm, norm.out + r * depth);
    }
  });
}

void rotary(const Rotary& problem) {
  const Rotary::Sizes sizes = problem.sizes;
  const int64_t half = problem.half;
  parallel_for(sizes[0] * sizes[1] * sizes[2], kGrain / half, [&](int64_t begin, int64_t end) {
    for (int64_t r = begin; r < end; ++r) {
      const Rotary::Sizes at{r / (sizes[1] * sizes[2]), r / sizes[2] % sizes[1], r % sizes[2]};
      const auto row_of = [&](const auto& all) {
        return all.data + at[0] * all.strides[0] + at[1] * all.strides[1] + at[2] * all.strides[2];
      };
      const float *x = row_of(problem.x), *cos = row_of(problem.cos), *sin = row_of(problem.sin);
      float* out = row_of(problem.out);
      along_row(half, [&](int64_t k, int64_t count) C10_ALWAYS_INLINE_ATTRIBUTE {
        const auto read = [&](const float* row) { return fetch(row + k, count); };
        const V a = read(x), b = read(x + half);
        store(out + k, a * read(cos) - b * read(sin), count);
        store(out + half + k, b * read(cos + half) + a * read(sin + half), count);
      });
    }
  });
}

} // namespace jagged::kernels::cpu::CPU_CAPABILITY
