#pragma once

#include "core/op_handle.h"
#include "kernels/common/attention.h"

namespace jagged {

// How far an attention window reaches to one side. Without a value, there is no limit.
using WindowSide = std::optional<int64_t>;

inline constexpr const char* kAttention = "jagged::attention";

// Attention within each sequence, on (rows, heads, features).
struct AttentionCall {
  using Tables = kernels::AttentionTables<OptionalTensor>;

  Tensor query, key, value, query_offsets, key_offsets;
  Tables tables; // each (heads or 1, entries)
  kernels::AttentionOptions options;
  OptionalTensor seed;
  std::optional<SymInt> max_seqlen; // the caller's bound on the lengths of both sides
  // Where each sequence begins in pair_bias, if several share their part of it. See shared_bias.h.
  OptionalTensor pair_starts;
  // With these, key and value are a cache, and key_offsets gives only the lengths. See cache.h.
  OptionalTensor key_starts;
  std::optional<int64_t> page_size;

  // The fused ops take a call as these arguments, which are in the order of fields().
  static constexpr const char* kSchema =
      "Tensor query, Tensor key, Tensor value, Tensor query_offsets, Tensor key_offsets, "
      "Tensor? key_bias, Tensor? pair_bias, Tensor? seed, float scale, float dropout_p, int? left, "
      "int? right, bool align_end, SymInt? max_seqlen=None, float softcap=0.0, bool silu=False, "
      "Tensor? alibi_slopes=None, Tensor? relative_bias=None, Tensor? sinks=None, "
      "Tensor? pair_starts=None";
  auto fields() {
    return std::tie(query, key, value, query_offsets, key_offsets, tables.key_bias,
                    tables.pair_bias, seed, options.scale, options.dropout, options.left,
                    options.right, options.align_end, max_seqlen, options.softcap, options.silu,
                    tables.alibi_slopes, tables.relative_bias, tables.sinks, pair_starts);
  }
};

inline double default_scale(const Tensor& query) {
  return 1 / std::sqrt(static_cast<double>(
                 std::max<int64_t>(query.sym_size(-1).guard_int(__FILE__, __LINE__), 1)));
}

struct Attended {
  Tensor output;
  Tensor logsumexp; // (rows, heads). It is +infinity for a query that sees nothing.
};

// Runs attention, in the fused kernels wherever they support the call. It also accepts boolean
// masks as biases, and draws the seed for dropout.
Attended attend(AttentionCall call);

} // namespace jagged
