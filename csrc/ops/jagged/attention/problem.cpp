#include "ops/jagged/attention/problem.h"

#include "ops/jagged/attention/shared_bias.h"

namespace jagged {
namespace {

constexpr const char* kOp = kAttention;

Sequences side_of(const Backend& backend, const AttentionCall& call, const Tensor& offsets,
                  const Tensor& rows) {
  check_dense(kOp, "query, key and value", rows);
  return {backend, kOp, offsets, rows.sym_size(0), rows, call.max_seqlen};
}

Sequences keys_of(const Backend& backend, const AttentionCall& call, const Sequences& queries) {
  check_dense(kOp, "query, key and value", call.key);
  if (call.key_starts) {
    return {backend, kOp, call.key_offsets, count_cached_keys(call), call.key, call.max_seqlen};
  }
  const bool has_one_side = call.key_offsets.is_same(call.query_offsets) &&
                            !is_opaque(call.query) &&
                            call.key.sym_size(0) == call.query.sym_size(0);
  return has_one_side ? queries : side_of(backend, call, call.key_offsets, call.key);
}

} // namespace

AttentionProblem::AttentionProblem(const Backend& backend, const AttentionCall& call)
    : call_(call),
      queries_(side_of(backend, call, call.query_offsets, call.query)),
      keys_(keys_of(backend, call, queries_)) {
  check_rows();
  check_options();
  check_tables();
  if (call.key_starts) {
    pages_ = checked_pages(call);
  }
  if (call.pair_starts) {
    pair_offsets_ = checked_pair_starts(call, queries_, keys_);
  } else if (call.tables.pair_bias) {
    pair_offsets_ = queries_.pair_offsets(keys_, call.tables.pair_bias->sym_size(1));
  }
}

void AttentionProblem::check_rows() const {
  const Tensor& query = call_.query;
  for (const Tensor* rows : {&query, &call_.key, &call_.value}) {
    check_dense(kOp, "query, key and value", *rows);
    TORCH_CHECK(rows->dim() == 3, kOp,
                ": query, key and value must have shape (rows, heads, features), but got ",
                rows->sym_sizes());
  }
  check_floating(kOp, query);
  const SymInt key_rows = call_.key.sym_size(0);
  const SymInt key_heads = call_.key.sym_size(1);
  check_matches(kOp, "key", call_.key, {key_rows, key_heads, query.sym_size(2)}, query);
  check_matches(kOp, "value", call_.value, {key_rows, key_heads, call_.value.sym_size(2)}, query);
  TORCH_CHECK(key_heads > 0 && query.sym_size(1) % key_heads == 0, kOp,
              ": the key heads must divide the query heads, but got ", key_heads, " and ",
              query.sym_size(1));
  queries_.require_same_batch(keys_);
}

void AttentionProblem::check_options() const {
  const kernels::AttentionOptions& options = call_.options;
  TORCH_CHECK(options.dropout >= 0 && options.dropout <= 1, kOp,
              ": dropout_p must be from 0 to 1, but got ", options.dropout);
  const int64_t least = std::min(options.left.value_or(0), options.right.value_or(0));
  TORCH_CHECK(least >= 0, kOp, ": a window must not be negative, but got ", least);
  TORCH_CHECK(options.softcap == 0 || (options.softcap >= 1e-30 && options.softcap <= 1e30), kOp,
              ": softcap must be positive and finite, from 1e-30 to 1e30, but got ",
              options.softcap);
  TORCH_CHECK(!options.silu || !call_.tables.sinks, kOp,
              ": sinks need the softmax activation, but got silu");
  if (call_.seed) {
    check_matches(kOp, "seed", *call_.seed, {1},
                  at::empty({0}, call_.query.options().dtype(at::kLong)));
  }
}

void AttentionProblem::check_tables() const {
  const AttentionCall::Tables& all = call_.tables;
  const auto check = [&](const char* name, const OptionalTensor& table,
                         const std::optional<SymInt>& entries) {
    if (table) {
      check_dense(kOp, name, *table, 2);
      const SymInt heads = known_equal(table->sym_size(0), 1) ? 1 : call_.query.sym_size(1);
      check_matches(kOp, name, *table, {heads, entries.value_or(table->sym_size(1))}, new_wide({}));
    }
  };
  check("the mask, heads first,", all.key_bias,
        !call_.key_starts              ? std::optional(call_.key.sym_size(0))
        : is_opaque(call_.key_offsets) ? std::nullopt
                                       : std::optional<SymInt>(keys_.total()));
  check("the mask, heads first,", all.pair_bias, std::nullopt);
  check("alibi_slopes", all.alibi_slopes, 1);
  check("relative_bias", all.relative_bias, std::nullopt);
  check("sinks", all.sinks, 1);
  TORCH_CHECK(!all.relative_bias || expect((all.relative_bias->sym_size(1) % 2).sym_eq(1)), kOp,
              ": relative_bias must have 2R + 1 entries, for the distances from -R to R, but got ",
              all.relative_bias->sym_size(1));
}

Tensor AttentionProblem::new_wide(SymIntArrayRef shape) const {
  return at::empty_symint(shape,
                          call_.query.options().dtype(at::toOpMathType(call_.query.scalar_type())));
}

kernels::Heads AttentionProblem::heads(const Tensor& rows) {
  const Tensor& held = held_.emplace_back(rows.stride(2) == 1 ? rows : rows.contiguous());
  return {held.const_data_ptr(), held.stride(0), held.stride(1)};
}

void* AttentionProblem::contiguous(const Tensor& tensor) {
  return const_cast<void*>(held_.emplace_back(tensor.contiguous()).const_data_ptr());
}

kernels::AttentionTables<kernels::HeadTable> AttentionProblem::tables(
    const AttentionCall::Tables& given) {
  kernels::AttentionTables<kernels::HeadTable> result;
  for (size_t i = 0; i < given.kAll.size(); ++i) {
    if (const OptionalTensor& table = given.*given.kAll[i]; table && table->numel() > 0) {
      const int64_t size = table->size(1);
      result.*result.kAll[i] = {contiguous(*table), table->size(0) > 1 ? size : 0, size};
    }
  }
  return result;
}

kernels::Attention AttentionProblem::for_kernel(const Attended& results) {
  const Tensor& query = call_.query;
  TORCH_CHECK_NOT_IMPLEMENTED(backend().has_floating_kernel(query), kOp,
                              ": there is no fused kernel for ", query.scalar_type(), " on ",
                              query.device());
  TORCH_CHECK(call_.options.dropout == 0 || call_.seed, kOp,
              ": dropout needs a seed, but got none");
  kernels::Attention problem{
      .dtype = kernel_dtype(query),
      .batch = queries_.count(),
      .queries = queries_.extent(),
      .keys = keys_.extent(),
      .heads = query.size(1),
      .key_heads = call_.key.size(1),
      .head_size = query.size(2),
      .value_size = call_.value.size(2),
      .query = heads(query),
      .key = heads(call_.key),
      .value = heads(call_.value),
      .options = call_.options,
      .tables = tables(call_.tables),
      .pair_offsets = pair_offsets_.defined() ? pair_offsets_.const_data_ptr<int64_t>() : nullptr,
      .seed = call_.seed ? call_.seed->const_data_ptr<int64_t>() : nullptr,
      .tf32 = allows_tf32(),
      .output = contiguous(results.output),
      .logsumexp = contiguous(results.logsumexp)};
  if (call_.key_starts) {
    problem.pages = {pages_.starts.const_data_ptr<int64_t>(), pages_.starts.size(1),
                     call_.page_size.value_or(problem.pages.size), call_.key.size(0)};
    TORCH_CHECK_NOT_IMPLEMENTED(query.is_cpu() || !call_.page_size, kOp,
                                ": only the CPU's kernel reads pages, but got ", query.device());
  }
  const int64_t largest =
      std::max({problem.queries.longest, problem.keys.longest, problem.heads, problem.head_size,
                problem.value_size, problem.tables.relative_bias.size});
  TORCH_CHECK(query.is_cpu() || largest < kernels::Attention::kDeviceLimit, kOp, ": on ",
              query.device(), ", lengths and other sizes must be under 2^29, but got ", largest);
  return problem;
}

} // namespace jagged
