// Layers for which each sequence has weights of its own, as it has for a per-sample gradient.
#include "ops/aten/helpers/windows.h"
#include "ops/aten/scope/hidden.h"

namespace jagged {
namespace {

bool has_own_weights(Call& call) {
  return is_jagged(call.tensor("weight")) || is_jagged(call.tensor("bias"));
}

Tensor take_out(Call& call, const char* name) {
  const Tensor given = call.tensor(name);
  if (given.defined()) {
    call[name] = IValue();
  }
  return given;
}

// With `kIsByChannel`, the weights are for dim 1, and otherwise for the last dims.
template <bool kIsByChannel>
Results norm(Call& call) {
  if (!has_own_weights(call)) {
    return run_usual_rule(call);
  }
  const Tensor x = call.tensor(), weight = take_out(call, "weight"), bias = take_out(call, "bias");
  const SymShape shape =
      kIsByChannel ? SymShape{x.sym_size(1)} : concat({}, call[1].toSymIntVector());
  const auto shaped = [&](const Tensor& own) {
    needs(same_sizes(own.sym_sizes(), shape), call);
    return kIsByChannel ? as_column(own, x.dim() - 1) : own;
  };
  Tensor y = call.run().tensor();
  const at::ScalarType dtype = y.scalar_type();
  y = weight.defined() ? y * shaped(weight) : y;
  return cast(bias.defined() ? y + shaped(bias) : y, dtype);
}

Results embedding(Call& call) {
  needs(!call["scale_grad_by_freq"].toBool(), call);
  const Tensor table = call.tensor();
  if (!is_jagged(table)) {
    return run_usual_rule(call);
  }
  const Tensor given = hidden(call.tensor(1));
  needs(table.dim() == 2 && position_of(table).is_uniform() && !call["sparse"].toBool() &&
            (given.scalar_type() == at::kLong || given.scalar_type() == at::kInt),
        call);
  const Jagged ids = unwrap(given);
  require(ids.values >= 0, "embedding: an index must not be negative, but got {0}", {ids.values},
          Fault::Index);
  const Tensor owners =
      as_column(ids.raggedness().spread(iota(ids.batch(), given.device())), ids.values.dim());
  Tensor rows = unwrap(table).values.index({move_dim(owners, 0, ids.dim() - 1), ids.values});
  if (const SymInt padding = call["padding_idx"].toSymInt(); padding >= 0) {
    rows = at::where((ids.values == at::Scalar(padding)).unsqueeze(-1), rows.detach(), rows);
  }
  return wrap({rows, ids.structure});
}

// A product of each sequence's windows with its own weights.
Results convolution(Call& call) {
  const Tensor weight = call.tensor(1);
  if (!has_own_weights(call)) {
    return run_usual_rule(call);
  }
  const Tensor bias = take_out(call, "bias");
  const int64_t count = weight.dim() - 2;
  needs(count > 0 && !any_ragged(weight.sym_sizes()) &&
            (!bias.defined() || same_sizes(bias.sym_sizes(), {weight.sym_size(0)})),
        call);
  const auto with_bias = [&](const Tensor& y) {
    return bias.defined() ? y + as_column(cast(bias, y.scalar_type()), count + 1) : y;
  };
  if (!is_jagged(weight)) {
    return with_bias(call.run().tensor());
  }
  const bool has_batch = call.tensor().dim() == weight.dim();
  Tensor x = has_batch ? call.tensor() : call.tensor().unsqueeze(0);
  const SymInt groups = call["groups"].toSymInt();
  needs(!call.name().starts_with("conv_transpose") && x.dim() == weight.dim() &&
            is_number(x.sym_size(1), weight.sym_size(1) * groups),
        call);
  const bool is_same = call["padding"].isString() && call["padding"].toStringRef() == "same";
  needs(is_same || call["padding"].isList() || call["padding"].toStringRef() == "valid", call);
  const Dims strides = option(call, "stride", count, 1), gaps = option(call, "dilation", count, 1);
  const Dims padding = option(call, "padding", count, 0);
  Dims spans, amounts;
  for (int64_t d = 0; d < count; ++d) {
    needs(padding[d] >= 0 && (!is_same || strides[d] == 1), call);
    const int64_t reach =
        spans.emplace_back((weight.sym_size(d + 2).expect_int() - 1) * gaps[d] + 1) - 1;
    amounts.insert(amounts.begin(),
                   {is_same ? reach / 2 : padding[d], is_same ? reach - reach / 2 : padding[d]});
  }
  x = at::constant_pad_nd(x, amounts).movedim(1, -1);
  for (int64_t d = 0; d < count; ++d) {
    x = x.unfold(d + 1, spans[d], strides[d]).slice(-1, 0, {}, gaps[d]);
  }
  // (items, the outputs' places, groups, a group's inputs)
  const Tensor windows = x.flatten(count + 1).unflatten_symint(-1, {groups, -1});
  const Tensor cells = windows.flatten(1, count).transpose(1, 2);
  const Tensor y = cells.matmul(weight.flatten(1).unflatten_symint(0, {groups, -1}).mT())
                       .mT()
                       .flatten(1, 2)
                       .unflatten_symint(2, windows.sym_sizes().slice(1, count));
  return with_bias(has_batch ? y : y.squeeze(0));
}

const RuleTable kRules(kInScope, {
                                     {"layer_norm rms_norm", norm<false>, "C", kOwn},
                                     {"group_norm instance_norm", norm<true>, "C", kOwn},
                                     {"embedding", embedding, "D", kOwn},
                                     {"conv1d conv2d conv3d conv_transpose1d conv_transpose2d "
                                      "conv_transpose3d",
                                      convolution, "C", kOwn},
                                 });

} // namespace
} // namespace jagged
