// Attention by ATen's variable-length CUDA kernels, which bring their own derivatives.
#include "core/wrap.h"
#include "ops/jagged/attention.h"
#include "ops/jagged/devices.h"
#include "ops/jagged/routes.h"

namespace jagged {
namespace {

// A traced size stands as the first of `bounds` that holds it, so that one graph serves many
// batches and is still guarded against the kernels' limits. Where none is known to, it is 0, which
// fits none.
int64_t bound_of(const SymInt& size, std::initializer_list<int64_t> bounds) {
  if (!size.is_symbolic()) {
    return size.expect_int();
  }
  if (TORCH_GUARD_OR_FALSE(size.sym_ge(1))) {
    for (const int64_t bound : bounds) {
      if (TORCH_GUARD_OR_FALSE(size.sym_le(bound))) {
        return bound;
      }
    }
  }
  return 0;
}

AttentionSide side_of(const Tensor& rows, const Tensor& offsets) {
  const int64_t total = bound_of(rows.sym_size(0), {1 << 18, 1 << 22});
  AttentionSide side{total, rows.sym_size(1).guard_int(__FILE__, __LINE__), 0, total};
  if (const Tensor host = is_opaque(offsets) ? Tensor() : known_on_host(offsets); host.defined()) {
    const RaggednessPtr known = Raggedness::from_offsets(host);
    side.shortest = known->facts().shortest;
    side.longest = known->facts().longest;
  }
  return side;
}

// Every row and head must begin at a multiple of 16 bytes.
Tensor operand(const Tensor& rows) {
  const auto fits = [&](int64_t dim) {
    return known_equal(rows.sym_stride(dim) * rows.element_size() % 16, 0) &&
           TORCH_GUARD_OR_FALSE(rows.sym_stride(dim).sym_gt(0));
  };
  return known_equal(rows.sym_stride(2), 1) && fits(0) && fits(1)
             ? aligned(rows)
             : rows.clone(at::MemoryFormat::Contiguous);
}

Tensor narrow_offsets(const Tensor& offsets) {
  return cast(offsets, at::kInt).contiguous();
}

Tensor flash(const AttentionCall& call, const AttentionFacts& facts) {
  // Any upper bound serves as the longest length. It drops a window that reaches the keys' bound,
  // and takes a queries' bound of 1 to mean that no sequence is empty.
  const SymInt longest =
      (is_opaque(call.query) ? call.query.sym_size(0).max(call.key.sym_size(0))
                             : SymInt(std::max(facts.queries.longest, facts.keys.longest)))
          .max(2);
  const bool causal = !call.left && call.right == 0;
  const auto window = [&](prim::Bound side) -> std::optional<SymInt> {
    return side && !causal ? std::min<int64_t>(*side, 1 << 30) : -1;
  };
  return std::get<0>(at::_flash_attention_forward_symint(
      operand(call.query), operand(call.key), operand(call.value),
      narrow_offsets(call.query_offsets), narrow_offsets(call.key_offsets), longest, longest,
      call.dropout_p, causal, /*return_debug_mask=*/false, call.scale, window(call.left),
      window(call.right)));
}

Tensor efficient(const AttentionCall& call, const AttentionFacts& facts) {
  const int64_t mask = call.right ? 1 : 0; // causal from the top left, or none
  return std::get<0>(at::_efficient_attention_forward(
                         operand(call.query).unsqueeze(0), operand(call.key).unsqueeze(0),
                         operand(call.value).unsqueeze(0), std::nullopt,
                         narrow_offsets(call.query_offsets), narrow_offsets(call.key_offsets),
                         facts.queries.longest, facts.keys.longest, 0, mask, facts.needs_gradient,
                         call.scale))
      .squeeze(0);
}

} // namespace

OptionalTensor attend_with_aten(const AttentionCall& call) {
  const at::Context& settings = at::globalContext();
  AttentionFacts facts{.capability = capability_of(call.query.device()),
                       .dtype = call.query.scalar_type(),
                       .batch = bound_of(call.query_offsets.sym_size(0) - 1, {1 << 12, 65535}),
                       .queries = side_of(call.query, call.query_offsets),
                       .keys = side_of(call.key, call.key_offsets),
                       .head_size = call.query.sym_size(2).guard_int(__FILE__, __LINE__),
                       .value_size = call.value.sym_size(2).guard_int(__FILE__, __LINE__),
                       .has_mask = call.key_bias || call.pair_bias,
                       .dropout = call.dropout_p,
                       .scale = call.scale,
                       .left = call.left,
                       .right = call.right,
                       .align_end = call.align_end,
                       .same_lengths = call.same_lengths,
                       .needs_gradient = records_gradient(call.query) ||
                                         records_gradient(call.key) ||
                                         records_gradient(call.value)};
  // Their backward passes add with atomics.
  if (facts.needs_gradient && settings.deterministicAlgorithms()) {
    return std::nullopt;
  }
  if (settings.userEnabledFlashSDP() && flash_attention_fits(facts)) {
    return flash(call, facts);
  }
  if (settings.userEnabledMemEfficientSDP() && efficient_attention_fits(facts)) {
    return efficient(call, facts);
  }
  return std::nullopt;
}

} // namespace jagged
