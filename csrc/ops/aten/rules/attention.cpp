// scaled_dot_product_attention, and the encoder layer that torch.nn runs in eval mode.
#include "ops/jagged/attention/attention.h"

#include "ops/aten/engine/lists.h"
#include "ops/aten/engine/rule.h"
#include "ops/aten/helpers/broadcast.h"
#include "ops/aten/helpers/heads.h"

namespace jagged {
namespace {

constexpr std::string_view kOp = "scaled_dot_product_attention";

Jagged sequences_of(const Tensor& operand, int64_t rank, const SymInt& batch) {
  TORCH_CHECK(operand.dim() == rank && rank >= 3, kOp,
              ": query, key and value must have one rank, of 3 or more, but got shape ",
              operand.sym_sizes());
  TORCH_CHECK_NOT_IMPLEMENTED(
      !is_jagged(operand) || (structure_of(operand).dim == rank - 2 && !structure_of(operand).box),
      kOp,
      ": only the second to last dim may be ragged, as in (batch, heads, j, features), but "
      "got shape ",
      operand.sym_sizes());
  return make_ragged(kOp, operand, rank - 2, batch);
}

// Whether key and value have the same holes, so that the kernels can read them where they lie.
bool is_cache(const Tensor& key, const Tensor& value, int64_t rank) {
  const auto fits = [&](const Tensor& x) {
    return is_jagged(x) && x.dim() == rank && structure_of(x).dim == rank - 2 &&
           structure_of(x).raggedness->has_holes() && !structure_of(x).raggedness->opaque() &&
           !may_be_differentiated(x);
  };
  if (!fits(key) || !fits(value)) {
    return false;
  }
  const Raggedness& keys = *structure_of(key).raggedness;
  const Raggedness& values = *structure_of(value).raggedness;
  return keys.row_count() == values.row_count() &&
         std::ranges::equal(numbers(keys.facts().offsets), numbers(values.facts().offsets));
}

// A mask that is the same for every query stays one number for each key. Returns its structure.
Structure set_mask(AttentionCall& attention, Tensor mask, const Heads& heads,
                   const RaggednessPtr& queries, const RaggednessPtr& keys) {
  const int64_t rank = heads.rank();
  TORCH_CHECK(is_jagged(mask) ? mask.dim() == rank : mask.dim() <= rank, kOp,
              ": the mask must broadcast to ", rank, " dims, but has shape ", mask.sym_sizes());
  mask = heads.with_rank(mask);
  const bool by_key = !is_ragged(mask.sym_size(-2)) && known_equal(mask.sym_size(-2), 1);
  for (const int64_t dim : {rank - 2, rank - 1}) {
    if (is_jagged(mask) && !is_ragged(mask.sym_size(dim)) && !known_equal(mask.sym_size(dim), 1)) {
      mask = wrap(make_ragged(kOp, mask, dim, keys->batch()));
    }
  }
  const Structure structure =
      by_key ? Structure{keys, rank - 1} : Structure::of({{rank - 2, queries}, {rank - 1, keys}});
  const Tensor values = Broadcast(kOp, structure, rank).values(mask).flatten(-2);
  const SymInt count = structure.raggedness->row_count();
  const bool shared = known_equal(product(values.sym_sizes().slice(0, rank - 3)), 1);
  const Tensor folded =
      shared ? values.reshape({1, -1}) : heads.cells({values.unsqueeze(-1), structure});
  (by_key ? attention.tables.key_bias : attention.tables.pair_bias) =
      folded.expand_symint({-1, count});
  return structure;
}

// With `level`, the sequences are that level's rows, and the mask is still one for all of them.
Tensor attended(Call& call, const Level* level = nullptr) {
  const Tensor query = call.tensor();
  const int64_t rank = query.dim();
  SymInt batch;
  call.for_each_tensor(
      [&](const Tensor& tensor) { batch = is_jagged(tensor) ? tensor.sym_size(0) : batch; });
  const Jagged queries = sequences_of(query, rank, batch);
  const bool in_cache = is_cache(call.tensor(1), call.tensor(2), rank);
  // In a cache, the values keep their holes and the structure gives only the lengths.
  const auto side = [&](const Tensor& x) {
    return in_cache ? Jagged{impl_of(x).values(), structure_of(x).packed()}
                    : sequences_of(x, rank, batch);
  };
  const Jagged keys = side(call.tensor(1));
  const Jagged values = side(call.tensor(2));
  keys.raggedness().require_same_lengths(kOp, values.raggedness());

  // Grouped heads go to the kernel as they are. Any others broadcast.
  const auto has_only_heads = [&](const Jagged* x) {
    return known_equal(product(x->values.sym_sizes().slice(0, rank - 4)), 1);
  };
  const bool grouped =
      rank >= 4 && std::ranges::all_of(std::array{&queries, &keys, &values}, has_only_heads) &&
      (call["enable_gqa"].toBool() || known_equal(keys.values.sym_size(rank - 4), 1)) &&
      keys.values.sym_size(rank - 4) == values.values.sym_size(rank - 4);
  const auto by_own_heads = [](const Jagged& x) { return x.rows().flatten(1, -2); };
  const Tensor shown = is_jagged(query) ? query : wrap(queries);
  const Heads heads =
      grouped ? Heads(kOp, {shown}) : Heads(kOp, {shown, call.tensor(1), call.tensor(2)});
  AttentionCall attention{heads.rows(queries), grouped ? by_own_heads(keys) : heads.rows(keys),
                          grouped ? by_own_heads(values) : heads.rows(values), queries.offsets(),
                          keys.offsets()};
  if (in_cache) {
    attention.key_starts = structure_of(call.tensor(1)).raggedness->starts();
  }
  if (const Tensor mask = call.tensor("attn_mask"); mask.defined()) {
    const auto for_mask = [&](const Jagged& x) {
      return level != nullptr ? x.raggedness().repeated() : x.structure.raggedness;
    };
    const Structure pairs = set_mask(attention, mask, heads, for_mask(queries), for_mask(keys));
    if (level != nullptr) {
      attention.pair_starts = level->lengths()->spread(pairs.raggedness->starts());
    }
  }
  attention.options.scale = call.get<double>("scale").value_or(default_scale(query));
  // On a GPU, the choice of a kernel goes by the lengths.
  if (!query.is_cpu() && !queries.raggedness().opaque() && !keys.raggedness().opaque()) {
    queries.raggedness().facts();
    keys.raggedness().facts();
  }
  attention.options.dropout = call["dropout_p"].toDouble();
  attention.options.right = call["is_causal"].toBool() ? WindowSide(0) : std::nullopt;
  const Tensor result =
      heads.wrap_rows(attend(std::move(attention)).output, queries.structure.raggedness);
  return is_jagged(query) ? result : make_regular(unwrap(result), rank - 2, query.sym_size(-2));
}

// As in triangle attention, where a copy for each row would have three ragged dims.
bool is_shared_by_rows(const Tensor& mask, const Level& level, const Call& rows) {
  const auto repeats_lengths = [&](const IValue& x) {
    return is_jagged(x) && structure_of(x.toTensor()).has_one_ragged_dim() &&
           structure_of(x.toTensor()).dim == level.rank() - 2 &&
           structure_of(x.toTensor()).raggedness->repeated();
  };
  return is_jagged(mask) && mask.dim() == level.rank() &&
         is_number(mask.sym_size(level.dim()), 1) &&
         !any_ragged(mask.sym_sizes().slice(0, mask.dim() - 2)) &&
         !is_number(mask.sym_size(-2), 1) &&
         std::ranges::all_of(std::span(rows.arguments()).first(3), repeats_lengths);
}

Results attention(Call& call) {
  std::vector<Tensor> operands;
  call.for_each_tensor([&](const Tensor& x) { operands.push_back(x); });
  const std::optional<Level> level = Level::before_last(kOp, operands, 2);
  if (!level) {
    return attended(call);
  }
  for (int i = 0; i < 3; ++i) {
    call[i] = level->operand(operands[i]);
  }
  const Tensor mask = call.tensor("attn_mask");
  if (is_shared_by_rows(mask, *level, call)) {
    return level->result(attended(call, &*level));
  }
  call["attn_mask"] = mask.defined() ? IValue(level->operand(mask)) : IValue();
  return level->result(call.finish().tensor());
}

Results encoder_layer(Call& call) {
  TORCH_CHECK_NOT_IMPLEMENTED(!call.tensor("mask").defined(), call.name(),
                              ": a mask is not supported with jagged input");
  const auto linear = [&](const Tensor& x, const char* weight, const char* bias) {
    return at::linear(x, call.tensor(weight), call.tensor(bias));
  };
  const auto attend = [&](const Tensor& x) {
    const std::vector<Tensor> parts = linear(x, "qkv_weight", "qkv_bias")
                                          .unflatten(-1, {3, call["num_heads"].toInt(), -1})
                                          .transpose(1, 3)
                                          .unbind(2);
    return linear(
        at::scaled_dot_product_attention(parts[0], parts[1], parts[2]).transpose(1, 2).flatten(2),
        "proj_weight", "proj_bias");
  };
  const auto feed_forward = [&](const Tensor& x) {
    const Tensor hidden = linear(x, "ffn_weight_1", "ffn_bias_1");
    return linear(call["use_gelu"].toBool() ? at::gelu(hidden) : hidden.relu(), "ffn_weight_2",
                  "ffn_bias_2");
  };
  const auto residual = [&](const Tensor& x, const auto& block, const char* weight,
                            const char* bias) {
    const auto norm = [&](const Tensor& y) {
      return at::layer_norm(y, {call["embed_dim"].toInt()}, call.tensor(weight), call.tensor(bias),
                            call["eps"].toDouble());
    };
    return call["norm_first"].toBool() ? x + block(norm(x)) : norm(x + block(x));
  };
  return residual(residual(call.tensor(), attend, "norm_weight_1", "norm_bias_1"), feed_forward,
                  "norm_weight_2", "norm_bias_2");
}

const RuleTable kRules("Attention",
                       {
                           {"scaled_dot_product_attention", attention, "K", kOnMatrices},
                           {"_transformer_encoder_layer_fwd", encoder_layer, "C", kOwn},
                       });

} // namespace
} // namespace jagged
