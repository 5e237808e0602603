// What the attention kernels are given, on any device. score.h says what the options do to a score.
#pragma once

#include "kernels/common/arguments.h"

#include <algorithm>
#include <limits>
#include <optional>

namespace jagged::kernels {

// The options that are plain numbers. They go from the op's schema to the kernels as they are.
struct AttentionOptions {
  double scale = 1;
  double dropout = 0;
  // Query i sees keys i - left to i + right. With align_end, the queries are shifted so that the
  // last query lines up with the last key.
  std::optional<int64_t> left, right;
  bool align_end = false;
  double softcap = 0; // 0 for none
  bool silu = false;  // in place of softmax

  // The position of the key that the first query lines up with. A key's distance from a query is
  // (key's position - query's position - diagonal).
  constexpr int64_t diagonal(int64_t queries, int64_t keys) const {
    return align_end ? keys - queries : 0;
  }
  // The values of (key's position - query's position) at which a key is seen.
  constexpr Range window(int64_t queries, int64_t keys) const {
    const int64_t all = queries + keys;
    return {std::max(diagonal(queries, keys) - std::min(left.value_or(all), all), -queries),
            std::min(diagonal(queries, keys) + std::min(right.value_or(all), all), keys) + 1};
  }
};

// The options that are arrays. Each has a row for each head, or one row for all.
template <class Table>
struct AttentionTables {
  Table key_bias{};      // an entry for each key of the batch
  Table pair_bias{};     // for each sequence, query and key, in that order
  Table alibi_slopes{};  // one entry
  Table relative_bias{}; // for each distance from -R to R
  Table sinks{};         // one entry

  static constexpr std::array kAll{&AttentionTables::key_bias, &AttentionTables::pair_bias,
                                   &AttentionTables::alibi_slopes, &AttentionTables::relative_bias,
                                   &AttentionTables::sinks};
};

// One of those arrays, in the accumulation type. It is absent if its data is null.
struct HeadTable {
  void* data = nullptr;
  int64_t head_stride = 0;
  int64_t size = 0;

  constexpr explicit operator bool() const { return data != nullptr; }
  template <class A>
  constexpr A* row(int64_t head) const {
    return static_cast<A*>(data) + head * head_stride;
  }
};

// A (rows, heads, features) array whose features are adjacent.
struct Heads {
  const void* data;
  int64_t row_stride;
  int64_t head_stride;

  static constexpr Heads contiguous(const void* data, int64_t heads, int64_t features) {
    return {data, heads * features, features};
  }
};

// Where the keys and values lie in a cache, which has room to spare. The offsets of the keys then
// give only their lengths. `starts` is null if there is no cache, and always in the backward pass.
struct Pages {
  const int64_t* starts = nullptr; // (batch, count): the first row of each page
  int64_t count = 1;               // The CUDA kernel takes only one page for each sequence.
  int64_t size = std::numeric_limits<int64_t>::max();
  int64_t rows = 0; // of the cache

  constexpr explicit operator bool() const { return starts != nullptr; }
};

struct Attention {
  // The CUDA kernels count positions, heads and features in 32 bits, and add a few of them up.
  static constexpr int64_t kDeviceLimit = int64_t{1} << 29;

  DType dtype;
  int64_t batch;
  Extent queries, keys;
  int64_t heads, key_heads, head_size, value_size;
  Heads query, key, value;
  AttentionOptions options;
  AttentionTables<HeadTable> tables;
  const int64_t* pair_offsets = nullptr; // where each sequence begins in a row of pair_bias
  const int64_t* seed = nullptr;         // for dropout
  bool tf32 = false;                     // float32 may be multiplied as TF32
  Pages pages;

  // Contiguous (rows, heads, value_size), and (rows, heads) in the accumulation type. A query that
  // sees nothing gives zeros, and a logsumexp of +infinity, which makes its gradients zero.
  void* output = nullptr;
  void* logsumexp = nullptr;
  // Optional: the rounding error of each logsumexp. It matters where a mask such as -1e9 lowers
  // all of a query's scores: the backward kernel's weights are exp(remainder) times too large.
  void* remainder = nullptr;
};

// The results are contiguous.
struct AttentionGradients {
  Heads output;
  void* query;
  void* key;
  void* value;
  // (rows, heads) in the accumulation type. The kernel writes delta: the dot product of each output
  // with its gradient, minus the gradient of its logsumexp, if that is given.
  void* delta;
  const void* logsumexp = nullptr;
  // The gradients of key_bias, pair_bias and relative_bias, where wanted. The caller fills them
  // with zeros, and gives each a row for every head.
  AttentionTables<HeadTable> tables;
  // Where each sequence begins in the gradient of pair_bias, if not where it does in that table.
  // These are trusted.
  const int64_t* pair_offsets = nullptr;
};

} // namespace jagged::kernels
