// The public attention ops, and the choice between the fused and the unfused route.
#include "core/tensor/wrap.h"
#include "ops/jagged/attention/fused.h"
#include "ops/jagged/attention/problem.h"
#include "ops/jagged/attention/unfused.h"
#include "ops/jagged/define.h"

namespace jagged {
namespace {

using prim::In;
constexpr const char* kOp = kAttention;
constexpr double kInfinity = std::numeric_limits<double>::infinity();

// An option of shape (heads) or, given its `entries`, (heads, entries), as a table.
OptionalTensor table_of(const char* name, const OptionalTensor& given, const Tensor& query,
                        const char* entries = nullptr) {
  if (!given) {
    return std::nullopt;
  }
  check_dense(kOp, name, *given, 0);
  TORCH_CHECK(given->is_floating_point(), kOp, ": ", name, " must be floating point, but got ",
              given->scalar_type());
  TORCH_CHECK(given->dim() == (entries != nullptr ? 2 : 1) &&
                  (query.dim() != 3 || expect(given->sym_size(0).sym_eq(query.sym_size(1)))),
              kOp, ": ", name, " must have shape (heads", entries != nullptr ? entries : "",
              ") for a query of shape ", query.sym_sizes(), ", but got ", given->sym_sizes());
  return entries != nullptr ? *given : given->unsqueeze(1);
}

// Result is the output, or the output and the logsumexp.
template <class Result>
Result attention(In query, In key, In value, In query_offsets, In key_offsets,
                 const OptionalTensor& mask, bool causal, std::optional<double> scale,
                 double dropout_p, WindowSide left, WindowSide right, bool align_end,
                 std::optional<double> softcap, const OptionalTensor& alibi_slopes,
                 const OptionalTensor& relative_bias, const OptionalTensor& sinks,
                 std::string_view activation, std::optional<SymInt> max_seqlen,
                 const OptionalTensor& key_starts, std::optional<int64_t> page_size) {
  constexpr bool kOutputAlone = std::is_same_v<Result, Tensor>;
  check_dense(kOp, "query", query);
  TORCH_CHECK(key_starts || !page_size, kOp, ": page_size needs key_starts, but got None");
  TORCH_CHECK(!mask || mask->dim() == 1 || mask->dim() == 2, kOp,
              ": the mask must have shape (key rows) or (key rows, heads), but got ",
              mask->sym_sizes());
  TORCH_CHECK(softcap != 0, kOp, ": softcap must be positive, or None for no cap, but got 0");
  TORCH_CHECK(activation == "softmax" || (kOutputAlone && activation == "silu"), kOp,
              ": activation must be \"softmax\"",
              kOutputAlone ? " or \"silu\"" : " to have a logsumexp", ", but got \"", activation,
              "\"");
  const Attended results =
      attend({query,
              key,
              value,
              query_offsets,
              key_offsets,
              {.key_bias = !mask              ? mask
                           : mask->dim() == 1 ? mask->unsqueeze(0)
                                              : mask->t(),
               .alibi_slopes = table_of("alibi_slopes", alibi_slopes, query),
               .relative_bias = table_of("relative_bias", relative_bias, query, ", 2R + 1"),
               .sinks = table_of("sinks", sinks, query)},
              {.scale = scale.value_or(default_scale(query)),
               .dropout = dropout_p,
               .left = left,
               .right = causal ? std::min<int64_t>(right.value_or(0), 0) : right,
               .align_end = align_end,
               .softcap = softcap.value_or(0),
               .silu = activation == "silu"},
              std::nullopt,
              std::move(max_seqlen),
              std::nullopt,
              key_starts,
              page_size});
  if constexpr (kOutputAlone) {
    return results.output;
  } else {
    return {results.output,
            results.logsumexp.masked_fill(results.logsumexp == kInfinity, -kInfinity)};
  }
}

template <class Result>
void define_attention(torch::Library& library, const char* name, const char* returns) {
  const prim::Handle op(name);
  const std::string signature = c10::str(
      "(Tensor query, Tensor key, Tensor value, Tensor query_offsets, Tensor key_offsets, "
      "Tensor? mask=None, *, bool causal=False, float? scale=None, float dropout_p=0.0, "
      "int? window_left=None, int? window_right=None, bool align_end=False, float? softcap=None, "
      "Tensor? alibi_slopes=None, Tensor? relative_bias=None, Tensor? sinks=None, "
      "str activation=\"softmax\", SymInt? max_seqlen=None, Tensor? key_starts=None, "
      "int? page_size=None) -> ",
      returns);
  define_composite(library, op, signature.c_str(), torch::CppFunction(attention<Result>),
                   Trait::AutocastsLower);
}

bool reads_cache_in_place(const AttentionCall& call) {
  const auto needs_gradient = [&](auto table) {
    return may_be_differentiated((call.tables.*table).value_or(Tensor()));
  };
  return can_fuse_attention(call.query) && (call.query.is_cpu() || !call.page_size) &&
         std::ranges::none_of(std::array{call.query, call.key, call.value},
                              may_be_differentiated) &&
         std::ranges::none_of(AttentionCall::Tables::kAll, needs_gradient);
}

} // namespace

Attended attend(AttentionCall call) {
  const at::ScalarType wide = at::toOpMathType(call.query.scalar_type());
  for (const auto member : AttentionCall::Tables::kAll) {
    if (OptionalTensor& table = call.tables.*member) {
      TORCH_CHECK(table->scalar_type() == at::kBool || table->is_floating_point(), kOp,
                  ": the mask must be bool or floating point, but got ", table->scalar_type());
      table = table->is_floating_point()
                  ? cast(*table, wide)
                  : at::zeros_like(*table, wide).masked_fill(~*table, -kInfinity);
    }
  }
  if (call.key_starts && !reads_cache_in_place(call)) {
    call = without_cache(std::move(call));
  }
  if (!can_fuse_attention(call.query) ||
      may_be_differentiated(call.tables.alibi_slopes.value_or(Tensor()))) {
    const AttentionProblem checked({}, call);
    return attend_unfused(call);
  }
  if (call.options.dropout > 0) {
    call.seed = at::randint(std::numeric_limits<int64_t>::max() / 2, {1},
                            call.query.options().dtype(at::kLong));
  }
  return attend_fused(std::move(call));
}

TORCH_LIBRARY_FRAGMENT(jagged, m) {
  define_attention<Tensor>(m, "attention", "Tensor");
  define_attention<prim::Two>(m, "attention_with_logsumexp", "(Tensor, Tensor)");
}

} // namespace jagged
