#include "ops/jagged/attention/shared_bias.h"

#include "core/layout/offsets.h"
#include "core/layout/required_ops.h"

namespace jagged {
namespace {

// The ranges of one head, and then again for each other head, whose cells follow.
std::pair<Tensor, Tensor> for_each_head(const BiasChunk& chunk, int64_t heads, at::Device device) {
  const Tensor starts = chunk.starts + iota(heads, at::kCPU).unsqueeze(1) * chunk.width;
  return {upload(starts.flatten(), device),
          upload(offsets_of(lengths_of(chunk.offsets).repeat(heads)), device)};
}

} // namespace

Tensor BiasChunk::queries_of(const Tensor& all) const {
  return all.defined() ? all.narrow(0, first_query, call.query.size(0)) : all;
}

Tensor BiasChunk::keys_of(const Tensor& all) const {
  return all.narrow(0, first_key, call.key.size(0));
}

void BiasChunk::add_gradient(const Tensor& shared, const Tensor& copies) const {
  const int64_t heads = shared.size(0);
  const auto [from, bounds] = for_each_head(*this, heads, shared.device());
  shared.narrow(1, first_cell, width)
      .add_(prim::put_ranges(copies.flatten(), from, bounds, heads * width, 0, false)
                .view({heads, width}));
}

void for_each_chunk(const AttentionCall& call, c10::function_ref<void(const BiasChunk&)> body) {
  const Tensor bias = call.tables.pair_bias.value_or(Tensor());
  const Tensor given = call.pair_starts.value_or(Tensor());
  check_index_vector(kAttention, "pair_starts", given, call.query.device());
  const Tensor queries = on_host(call.query_offsets), keys = on_host(call.key_offsets);
  const Tensor starts = on_host(given), cells = offsets_of(lengths_of(queries) * lengths_of(keys));
  const int64_t batch = queries.numel() - 1;
  TORCH_CHECK(bias.defined() && starts.numel() == batch && !call.key_starts &&
                  !call.tables.key_bias && !call.tables.relative_bias && !call.tables.sinks,
              kAttention,
              ": pair_starts needs pair_bias as the only table, and a start for each of ", batch,
              " sequences, but has shape ", given.sizes());
  const Tensor ends = starts + lengths_of(cells);
  require((starts >= 0).logical_and(ends <= bias.size(1)),
          c10::str(kAttention, ": the pairs of sequence {} must lie within the ", bias.size(1),
                   " of pair_bias, but begin at {0}"),
          {starts});
  // On the CPU, a chunk's bias and gradient should stay in the cache.
  const int64_t most = (int64_t{1} << (bias.is_cpu() ? 19 : 25)) / call.query.size(1);
  const auto bounds = numbers(cells);
  for (int64_t first = 0, end = 0; first < batch; first = end) {
    end = std::max(first + 1,
                   std::ranges::upper_bound(bounds, bounds[first] + most) - bounds.begin() - 1);
    const auto part = [&](const Tensor& offsets) {
      return offsets.slice(0, first, end + 1) - numbers(offsets)[first];
    };
    const auto low = starts.slice(0, first, end).min().item<int64_t>();
    BiasChunk chunk{call,
                    numbers(queries)[first],
                    numbers(keys)[first],
                    low,
                    ends.slice(0, first, end).max().item<int64_t>() - low,
                    starts.slice(0, first, end) - low,
                    part(cells)};
    AttentionCall& own = chunk.call;
    own.query = call.query.slice(0, chunk.first_query, numbers(queries)[end]);
    own.key = call.key.slice(0, chunk.first_key, numbers(keys)[end]);
    own.value = chunk.keys_of(call.value);
    own.query_offsets = upload(part(queries), bias.device());
    own.key_offsets = upload(part(keys), bias.device());
    own.seed = call.seed ? OptionalTensor(*call.seed + first) : std::nullopt;
    own.pair_starts.reset();
    const int64_t heads = bias.size(0), count = bounds[end] - bounds[first];
    const auto [from, offsets] = for_each_head(chunk, heads, bias.device());
    own.tables.pair_bias = prim::take_ranges(bias.narrow(1, low, chunk.width).flatten(), from,
                                             offsets, heads * count, false)
                               .view({heads, count});
    body(chunk);
  }
}

} // namespace jagged
