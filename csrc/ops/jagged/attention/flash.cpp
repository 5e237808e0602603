#include "ops/jagged/attention/flash.h"

#include "ops/jagged/aten_eligibility.h"

namespace jagged {
namespace {

bool have_same_lengths(const Sequences& a, const Sequences& b) {
  return a.offsets().is_same(b.offsets()) ||
         (a.is_known() && b.is_known() && std::ranges::equal(a.host(), b.host()));
}

// Every row and head must begin at a multiple of 16 bytes.
Tensor operand(const Tensor& rows) {
  const auto fits = [&](int64_t dim) {
    return rows.stride(dim) > 0 && rows.stride(dim) * rows.element_size() % 16 == 0;
  };
  return rows.stride(2) == 1 && fits(0) && fits(1) ? aligned(rows)
                                                   : rows.clone(at::MemoryFormat::Contiguous);
}

// What both passes take.
struct Arguments {
  Tensor query, key, value, query_offsets, key_offsets;
  int64_t longest;
  bool causal;
  int64_t left, right;

  explicit Arguments(const AttentionProblem& problem)
      : query(operand(problem.call().query)),
        key(operand(problem.call().key)),
        value(operand(problem.call().value)),
        query_offsets(problem.queries().offsets().to(at::kInt)),
        key_offsets(have_same_lengths(problem.queries(), problem.keys())
                        ? query_offsets
                        : problem.keys().offsets().to(at::kInt)),
        // One bound for both sides, since it drops a window that reaches the keys' bound.
        longest(std::max(problem.queries().longest(), problem.keys().longest())) {
    const kernels::AttentionOptions& options = problem.call().options;
    causal = !options.left && options.right == 0;
    const auto window = [&](WindowSide side) {
      return side && !causal ? std::min<int64_t>(*side, 1 << 30) : -1;
    };
    left = window(options.left);
    right = window(options.right);
  }
};

} // namespace

bool flash_serves(const AttentionProblem& problem, bool backward) {
  const AttentionCall& call = problem.call();
  // Its backward pass adds with atomics.
  if (call.query.is_cpu() || is_opaque(call.query) || call.key_starts ||
      (backward && at::globalContext().deterministicAlgorithms())) {
    return false;
  }
  const auto side = [](const Sequences& sequences, const Tensor& rows) {
    return AttentionSide{sequences.total(), rows.size(1), sequences.longest()};
  };
  return flash_attention_fits({.capability = problem.backend().capability(call.query.device()),
                               .dtype = call.query.scalar_type(),
                               .batch = problem.queries().count(),
                               .queries = side(problem.queries(), call.query),
                               .keys = side(problem.keys(), call.key),
                               .head_size = call.query.size(2),
                               .value_size = call.value.size(2),
                               .options = call.options,
                               .has_tables = std::ranges::any_of(
                                   AttentionCall::Tables::kAll,
                                   [&](auto table) { return (call.tables.*table).has_value(); }),
                               .same_lengths = have_same_lengths(problem.queries(), problem.keys()),
                               .backward = backward});
}

Attended flash_forward(const AttentionProblem& problem) {
  const Arguments a(problem);
  const auto results = at::_flash_attention_forward(
      a.query, a.key, a.value, a.query_offsets, a.key_offsets, a.longest, a.longest, 0, a.causal,
      /*return_debug_mask=*/false, problem.call().options.scale, a.left, a.right);
  const Tensor& by_head = std::get<1>(results);
  check_matches(kAttention, "the logsumexp of ATen's flash kernel", by_head,
                {a.query.size(1), a.query.size(0)}, problem.new_wide({}));
  return {std::get<0>(results).contiguous(), by_head.t().contiguous()};
}

std::vector<Tensor> flash_backward(const AttentionProblem& problem, const Attended& results,
                                   const Tensor& grad) {
  const Arguments a(problem);
  const Tensor unused_random_state = at::empty({2}, grad.options().dtype(at::kUInt64));
  const auto [query, key, value] = at::_flash_attention_backward(
      aligned(grad.contiguous()), a.query, a.key, a.value, aligned(results.output.contiguous()),
      results.logsumexp.t().contiguous(), a.query_offsets, a.key_offsets, a.longest, a.longest, 0,
      a.causal, unused_random_state, unused_random_state, problem.call().options.scale, a.left,
      a.right);
  return {query.contiguous(), key.contiguous(), value.contiguous()};
}

} // namespace jagged
