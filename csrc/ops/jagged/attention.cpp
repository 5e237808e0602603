// Fused attention.
#include "ops/jagged/attention.h"

#include "ops/jagged/define.h"
#include "ops/jagged/sequences.h"

#include <torch/csrc/autograd/autograd.h>

namespace jagged {
namespace {

using prim::Bound;
using prim::In;
constexpr const char* kOp = "jagged::attention";

// A call that has been checked.
class Problem {
 public:
  explicit Problem(const AttentionCall& call)
      : call_(call),
        queries_(kOp, call.query_offsets, call.query),
        keys_(kOp, call.key_offsets, call.key) {
    const Tensor& query = call.query;
    for (const Tensor* rows : {&query, &call.key, &call.value}) {
      check_dense(kOp, "query, key and value", *rows);
      TORCH_CHECK(rows->dim() == 3, kOp,
                  ": query, key and value must have shape (rows, heads, features), but got ",
                  rows->sym_sizes());
    }
    check_floating(kOp, query);
    const SymInt key_heads = call.key.sym_size(1);
    check_matches(kOp, "key", call.key, {call.key.sym_size(0), key_heads, query.sym_size(2)},
                  query);
    check_matches(kOp, "value", call.value,
                  {call.key.sym_size(0), key_heads, call.value.sym_size(2)}, query);
    TORCH_CHECK(key_heads > 0 && query.sym_size(1) % key_heads == 0, kOp,
                ": the key heads must divide the query heads, but got ", key_heads, " and ",
                query.sym_size(1));
    queries_.require_same_batch(keys_);
    TORCH_CHECK(call.dropout_p >= 0 && call.dropout_p <= 1, kOp,
                ": dropout_p must be from 0 to 1, but got ", call.dropout_p);
    TORCH_CHECK(call.left.value_or(0) >= 0 && call.right.value_or(0) >= 0, kOp,
                ": a window must not be negative, but got ",
                std::min(call.left.value_or(0), call.right.value_or(0)));
    TORCH_CHECK(!call.key_bias || !call.pair_bias, kOp, ": expected one mask at most, but got two");
    if (const OptionalTensor& bias = call.key_bias ? call.key_bias : call.pair_bias) {
      check_dense(kOp, "the mask", *bias, 2);
      const SymInt heads = known_equal(bias->sym_size(0), 1) ? 1 : query.sym_size(1);
      check_matches(kOp, "the mask, heads first,", *bias,
                    {heads, call.key_bias ? call.key.sym_size(0) : bias->sym_size(1)},
                    new_wide({}));
    }
    if (call.seed) {
      check_matches(kOp, "seed", *call.seed, {1}, at::empty({0}, query.options().dtype(at::kLong)));
    }
    if (call.pair_bias) {
      pair_offsets_ = queries_.pair_offsets(keys_, call.pair_bias->sym_size(1));
    }
  }

  SymShape output_shape() const {
    return {call_.query.sym_size(0), call_.query.sym_size(1), call_.value.sym_size(2)};
  }
  SymShape logsumexp_shape() const { return {call_.query.sym_size(0), call_.query.sym_size(1)}; }
  Tensor new_wide(SymIntArrayRef shape) const {
    return at::empty_symint(
        shape, call_.query.options().dtype(at::toOpMathType(call_.query.scalar_type())));
  }

  kernels::Heads heads(const Tensor& rows) {
    const Tensor& held = held_.emplace_back(rows.stride(2) == 1 ? rows : rows.contiguous());
    return {held.const_data_ptr(), held.stride(0), held.stride(1)};
  }

  void* contiguous(const Tensor& tensor) {
    return const_cast<void*>(held_.emplace_back(tensor.contiguous()).const_data_ptr());
  }

  kernels::Attention for_kernel(const Tensor& output, const Tensor& logsumexp) {
    const Tensor& query = call_.query;
    TORCH_CHECK_NOT_IMPLEMENTED(has_floating_kernel(query), kOp, ": there is no fused kernel for ",
                                query.scalar_type(), " on ", query.device());
    TORCH_CHECK(call_.dropout_p == 0 || call_.seed, kOp, ": dropout needs a seed, but got none");
    constexpr int64_t kUnbounded = kernels::Attention::kUnbounded;
    const OptionalTensor& bias = call_.key_bias ? call_.key_bias : call_.pair_bias;
    return {.dtype = kernel_dtype(query),
            .batch = queries_.count(),
            .query_offsets = queries_.offsets().const_data_ptr<int64_t>(),
            .key_offsets = keys_.offsets().const_data_ptr<int64_t>(),
            .query_rows = queries_.total(),
            .key_rows = keys_.total(),
            .heads = query.size(1),
            .key_heads = call_.key.size(1),
            .head_size = query.size(2),
            .value_size = call_.value.size(2),
            .query = heads(query),
            .key = heads(call_.key),
            .value = heads(call_.value),
            .scale = call_.scale,
            .left = std::min(call_.left.value_or(kUnbounded), kUnbounded),
            .right = std::min(call_.right.value_or(kUnbounded), kUnbounded),
            .align_end = call_.align_end,
            .bias = bias ? contiguous(*bias) : nullptr,
            .bias_head_stride = bias && bias->size(0) > 1 ? bias->size(1) : 0,
            .pair_offsets = call_.pair_bias ? pair_offsets_.const_data_ptr<int64_t>() : nullptr,
            .cells = call_.pair_bias ? bias->size(1) : 0,
            .dropout = call_.dropout_p,
            .seed = call_.seed ? call_.seed->const_data_ptr<int64_t>() : nullptr,
            .output = contiguous(output),
            .logsumexp = contiguous(logsumexp)};
  }

 private:
  const AttentionCall& call_;
  Sequences queries_, keys_;
  Tensor pair_offsets_;
  std::vector<Tensor> held_;
};

// The two fused ops take the fields of an AttentionCall as their last arguments.
template <class... Fields>
prim::Two forward(Fields... fields) {
  const AttentionCall call{fields...};
  Problem problem(call);
  const Tensor output = at::empty_symint(problem.output_shape(), call.query.options());
  const Tensor logsumexp = problem.new_wide(problem.logsumexp_shape());
  if (!is_complete(logsumexp)) {
    kernels_for(output).attention(problem.for_kernel(output, logsumexp));
  }
  return {output, logsumexp};
}

template <class... Fields>
prim::Three backward(In grad, In output, In logsumexp, Fields... fields) {
  const AttentionCall call{fields...};
  Problem problem(call);
  check_matches(kOp, "grad", grad, problem.output_shape(), call.query);
  check_matches(kOp, "output", output, problem.output_shape(), call.query);
  check_matches(kOp, "logsumexp", logsumexp, problem.logsumexp_shape(), problem.new_wide({}));
  const Tensor query = new_like(call.query);
  const Tensor key = new_like(call.key);
  const Tensor value = new_like(call.value);
  if (!is_opaque(query)) {
    kernels_for(query).attention_backward(
        problem.for_kernel(output, logsumexp),
        {problem.heads(grad), query.data_ptr(), key.data_ptr(), value.data_ptr()});
  }
  return {query, key, value};
}

template <class Op, class... Leading>
auto call_fused(const Op& op, const AttentionCall& c, const Leading&... leading) {
  return op(leading..., c.query, c.key, c.value, c.query_offsets, c.key_offsets, c.key_bias,
            c.pair_bias, c.seed, c.scale, c.dropout_p, c.left, c.right, c.align_end);
}

Gradients derivative(const Recorded& r) {
  const auto& a = r.arguments;
  AttentionCall call{r[0],
                     r[1],
                     r[2],
                     r[3],
                     r[4],
                     r.optional(5),
                     r.optional(6),
                     r.optional(7),
                     a[8].toDouble(),
                     a[9].toDouble(),
                     a[10].toOptional<int64_t>(),
                     a[11].toOptional<int64_t>(),
                     a[12].toBool()};
  TORCH_CHECK_NOT_IMPLEMENTED(!r.wanted[5] && !r.wanted[6], kOp,
                              ": the fused op has no gradient for its mask");
  if (!at::GradMode::is_enabled()) {
    const auto [query, key, value] =
        call_fused(prim::attention_backward, call, r.grad, r.results[0], r.results[1]);
    return {query, key, value};
  }
  TORCH_CHECK_NOT_IMPLEMENTED(call.dropout_p == 0, kOp,
                              ": double backward needs dropout_p = 0, but got ", call.dropout_p);
  // Aliases tell the three apart when they are one tensor.
  Gradients inputs;
  for (Tensor* rows : {&call.query, &call.key, &call.value}) {
    *rows = inputs.emplace_back(rows->requires_grad() ? rows->alias()
                                                      : rows->detach().requires_grad_());
  }
  return torch::autograd::grad({attend_unfused(call)}, inputs, {r.grad}, true, true);
}

Tensor attention(In query, In key, In value, In query_offsets, In key_offsets,
                 const OptionalTensor& mask, bool causal, std::optional<double> scale,
                 double dropout_p, Bound left, Bound right, bool align_end) {
  check_dense(kOp, "query", query);
  AttentionCall call{query, key, value, query_offsets, key_offsets};
  if (mask) {
    TORCH_CHECK(mask->dim() == 1 || mask->dim() == 2, kOp,
                ": the mask must have shape (key rows) or (key rows, heads), but got ",
                mask->sym_sizes());
    call.key_bias = mask->dim() == 1 ? mask->unsqueeze(0) : mask->t();
  }
  call.scale = scale.value_or(default_scale(query));
  call.dropout_p = dropout_p;
  call.left = left;
  call.right = causal ? std::min<int64_t>(right.value_or(0), 0) : right;
  call.align_end = align_end;
  call.same_lengths = query_offsets.is_same(key_offsets);
  return attend(std::move(call));
}

} // namespace

Tensor attend(AttentionCall call) {
  bool fused = has_floating_kernel(call.query);
  for (OptionalTensor* mask : {&call.key_bias, &call.pair_bias}) {
    if (*mask) {
      const Tensor given = **mask;
      const at::ScalarType wide = at::toOpMathType(call.query.scalar_type());
      TORCH_CHECK(given.scalar_type() == at::kBool || given.is_floating_point(), kOp,
                  ": the mask must be bool or floating point, but got ", given.scalar_type());
      *mask = given.is_floating_point()
                  ? cast(given, wide)
                  : at::zeros_like(given, wide)
                        .masked_fill(~given, -std::numeric_limits<double>::infinity());
      fused = fused && !(given.requires_grad() && at::GradMode::is_enabled());
    }
  }
  if (!fused) {
    const Problem checked(call);
    return attend_unfused(call);
  }
  if (!call.query.is_cpu()) {
    const Problem checked(call);
    if (OptionalTensor result = attend_with_aten(call)) {
      return *std::move(result);
    }
  }
  if (call.dropout_p > 0) {
    call.seed = at::randint(std::numeric_limits<int64_t>::max() / 2, {1},
                            call.query.options().dtype(at::kLong));
  }
  return std::get<0>(call_fused(prim::fused_attention, call));
}

TORCH_LIBRARY_FRAGMENT(jagged, m) {
  const std::string fields =
      "Tensor query, Tensor key, Tensor value, Tensor query_offsets, Tensor key_offsets, Tensor? "
      "key_bias, Tensor? pair_bias, "
      "Tensor? seed, float scale, float dropout_p, int? left, int? right, bool align_end";
  define(m, prim::fused_attention, c10::str("(", fields, ") -> (Tensor, Tensor)").c_str(), forward,
         {derivative, Keep::Both});
  define(m, prim::attention_backward,
         c10::str("(Tensor grad, Tensor output, Tensor logsumexp, ", fields,
                  ") -> (Tensor, Tensor, Tensor)")
             .c_str(),
         backward);
  compose(m, prim::attention,
          "(Tensor query, Tensor key, Tensor value, Tensor query_offsets, Tensor key_offsets, "
          "Tensor? mask=None, *, bool causal=False, "
          "float? scale=None, float dropout_p=0.0, int? window_left=None, int? window_right=None, "
          "bool align_end=False) -> Tensor",
          attention);
  autocast_lower(m, prim::attention);
}

} // namespace jagged
