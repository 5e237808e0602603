// Which calls the tuned CUDA kernels of ATen and CUB can take. Each limit is from their source.
#pragma once

#include <c10/core/ScalarType.h>

#include <optional>

namespace jagged {

// One side of an attention call. A length that is not known has its widest bound.
struct AttentionSide {
  int64_t rows, heads, shortest, longest;
};

struct AttentionFacts {
  int capability;
  c10::ScalarType dtype;
  int64_t batch;
  AttentionSide queries, keys;
  int64_t head_size, value_size;
  bool has_mask = false;
  double dropout = 0, scale = 1;
  std::optional<int64_t> left, right;
  bool align_end = false, same_lengths = false;
  bool needs_gradient = false;
};

bool flash_attention_fits(const AttentionFacts& call);
bool efficient_attention_fits(const AttentionFacts& call);

// (rows, width) against a matrix, or other rows, of `other_width` columns. It has no head dim.
struct MatmulFacts {
  int capability;
  c10::ScalarType dtype;
  int64_t batch, rows, width, other_width;
};

bool grouped_gemm_fits(const MatmulFacts& call);

bool sort_fits(int64_t rows, int64_t batch, int64_t width);

} // namespace jagged
