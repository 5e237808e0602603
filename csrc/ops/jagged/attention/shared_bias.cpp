#include "ops/jagged/attention/shared_bias.h"

#include "core/layout/offsets.h"

namespace jagged {

Tensor checked_pair_starts(const AttentionCall& call, const Sequences& queries,
                           const Sequences& keys) {
  const Tensor bias = call.tables.pair_bias.value_or(Tensor());
  const Tensor given = call.pair_starts.value_or(Tensor());
  check_index_vector(kAttention, "pair_starts", given, call.query.device());
  TORCH_CHECK(
      bias.defined() && expect(given.sym_size(0).sym_eq(queries.batch())) && !call.key_starts &&
          !call.tables.key_bias && !call.tables.relative_bias && !call.tables.sinks,
      kAttention, ": pair_starts needs pair_bias as the only table, and a start for each of ",
      queries.batch(), " sequences, but has shape ", given.sym_sizes());
  if (is_opaque(call.query)) {
    return given;
  }
  Tensor starts = cast(given, at::kLong).contiguous();
  require((starts >= 0).logical_and(starts <= bias.size(1) - queries.lengths() * keys.lengths()),
          c10::str(kAttention, ": the pairs of sequence {} must lie within the ", bias.size(1),
                   " of pair_bias, but begin at {0}"),
          {starts});
  return starts;
}

Tensor BiasChunk::queries_of(const Tensor& all) const {
  return all.defined() ? all.narrow(0, first_query, call.query.size(0)) : all;
}

Tensor BiasChunk::keys_of(const Tensor& all) const {
  return all.narrow(0, first_key, call.key.size(0));
}

void BiasChunk::add_gradient(const Tensor& shared, const Tensor& own) const {
  const auto from = numbers(starts), bounds = numbers(offsets);
  const auto size = [&](size_t i) { return bounds[i + 1] - bounds[i]; };
  for (size_t first = 0, end = 0; first < from.size(); first = end) {
    while (end < from.size() && from[end] == from[first] && size(end) == size(first)) {
      ++end;
    }
    const Tensor run = own.slice(1, bounds[first], bounds[end])
                           .unflatten(1, {static_cast<int64_t>(end - first), size(first)});
    shared.narrow(1, from[first], size(first)).add_(run.sum(1));
  }
}

void for_each_chunk(const AttentionCall& call, c10::function_ref<void(const BiasChunk&)> body) {
  const Tensor bias = call.tables.pair_bias.value_or(Tensor()).contiguous();
  const Tensor given = call.pair_starts.value_or(Tensor());
  const Tensor queries = on_host(call.query_offsets), keys = on_host(call.key_offsets);
  const Tensor starts = on_host(given), cells = offsets_of(lengths_of(queries) * lengths_of(keys));
  const int64_t batch = queries.numel() - 1;
  // On the CPU, a chunk's gradient should stay in the cache.
  const int64_t most = (int64_t{1} << (bias.is_cpu() ? 20 : 25)) / call.query.size(1);
  const auto bounds = numbers(cells);
  for (int64_t first = 0, end = 0; first < batch; first = end) {
    end = std::max<int64_t>(
        first + 1, std::ranges::upper_bound(bounds, bounds[first] + most) - bounds.begin() - 1);
    const auto part = [&](const Tensor& offsets) {
      return offsets.slice(0, first, end + 1) - numbers(offsets)[first];
    };
    BiasChunk chunk{call, numbers(queries)[first], numbers(keys)[first],
                    starts.slice(0, first, end), part(cells)};
    AttentionCall& own = chunk.call;
    own.query = call.query.slice(0, chunk.first_query, numbers(queries)[end]);
    own.key = call.key.slice(0, chunk.first_key, numbers(keys)[end]);
    own.value = chunk.keys_of(call.value);
    own.query_offsets = upload(part(queries), bias.device());
    own.key_offsets = upload(part(keys), bias.device());
    own.seed = call.seed ? OptionalTensor(*call.seed + first) : std::nullopt;
    own.pair_starts = given.slice(0, first, end);
    own.tables.pair_bias = bias;
    body(chunk);
  }
}

} // namespace jagged
