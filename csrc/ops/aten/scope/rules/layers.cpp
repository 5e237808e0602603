// Layers whose usual rules need to see the batch.
#include "ops/aten/engine/each_alone.h"
#include "ops/aten/engine/registry.h"
#include "ops/aten/engine/run_aligned.h"
#include "ops/aten/scope/hidden.h"

namespace jagged {
namespace {

// The one op across the batch. Its samples are those of all the sequences.
Results batch_norm(Call& call) {
  const Tensor x = call.tensor();
  const bool is_of_batch = call.get<bool>("training").value_or(true);
  Tensor weight, bias;
  if (is_jagged(call["weight"]) || is_jagged(call["bias"])) {
    weight = std::exchange(call["weight"], IValue()).toOptional<Tensor>().value_or(Tensor());
    bias = std::exchange(call["bias"], IValue()).toOptional<Tensor>().value_or(Tensor());
  }
  const bool fits = x.dim() > 1 && !is_ragged(x.sym_size(1)) && !is_jagged(call["running_mean"]) &&
                    !is_jagged(call["running_var"]);
  if (!fits && is_of_batch) { // the loop would give each sequence its own statistics
    Scope::current()->refuse("its batch norm has no channels that all sequences share");
  }
  needs(fits, call);
  const bool is_one_item = is_jagged(x) && is_number(x.sym_size(0), 1);
  call[0] = !is_jagged(x) ? x
            : is_one_item ? reading_real_batch(x)
                          : batch_first(x).transpose(1, 2);
  const Tensor& samples = call[0].toTensor();
  TORCH_CHECK_VALUE(!is_of_batch || samples.sym_numel() != samples.sym_size(1),
                    "batch_norm: expected more than 1 value for each channel in training");
  Results results = call.finish();
  Tensor y = results.tensor();
  if (is_jagged(x)) {
    y = is_one_item ? new_batch_of_one(y)
                    : with_batch_at(y.transpose(1, 2), BatchPosition::hidden());
  }
  const auto for_channels = [&](const Tensor& each) {
    return each.reshape_symint(concat({-1}, SymShape(x.dim() - 2, SymInt(1))));
  };
  y = weight.defined() ? y * for_channels(weight) : y;
  results[0] = bias.defined() ? y + for_channels(bias) : y;
  return results;
}

Results recurrent(Call& call) {
  const int64_t dim = call["batch_first"].toBool() ? 0 : 1;
  visit_tensors(call["params"], [&](const Tensor& weight) { needs(!is_jagged(weight), call); });
  call[0] = with_batch_in(call.tensor(), dim);
  replace_tensors(call["hx"], [](const Tensor& h) { return with_batch_in(h, 1).contiguous(); });
  return call.finish().map([dim, is_state = false](const Tensor& result) mutable {
    return with_one_in(result, std::exchange(is_state, true) ? 1 : dim);
  });
}

// A packed batch of one is its sequence.
Results recurrent_packed(Call& call) {
  needs(Rows(call.tensor("batch_sizes")).values.eq(1).all().item<bool>(), call);
  torch::jit::Stack arguments{call.tensor().unsqueeze(0)};
  arguments.insert(arguments.end(), call.arguments().begin() + 2, call.arguments().end());
  arguments.emplace_back(true);
  Results results =
      Call(c10::Dispatcher::singleton().findSchemaOrThrow(call.schema().name().c_str(), "input"),
           std::move(arguments))
          .finish();
  results[0] = results.tensor().squeeze(0);
  return results;
}

Results attention(Call& call) {
  const int64_t rank = call.tensor().dim();
  bool is_one_item = rank > 2;
  call.for_each_tensor([&](const Tensor& x) {
    is_one_item =
        is_one_item && (x.dim() < rank || (x.dim() == rank && is_number(x.sym_size(0), 1)));
  });
  if (is_one_item && call.tensor(1).dim() == rank && call.tensor(2).dim() == rank) {
    call[0] = hidden(call.tensor());
    call.map_tensors([&](Tensor x) {
      while (is_jagged(x) && x.dim() < rank) {
        x = x.unsqueeze(0);
      }
      return is_jagged(x) ? reading_real_batch(x) : x;
    });
    return new_batch_of_one(call.finish().tensor());
  }
  if (call["enable_gqa"].toBool() && rank > 2) {
    for (const int place : {1, 2}) {
      const SymInt heads = call.tensor().sym_size(-3), own = call.tensor(place).sym_size(-3);
      needs(!is_ragged(heads) && !is_ragged(own) && own > 0 && heads % own == 0, call);
      call[place] = call.tensor(place).repeat_interleave_symint(heads / own, -3);
    }
    call["enable_gqa"] = false;
  }
  return run_usual_rule(call);
}

// The other results only serve the dense op's backward pass, and it often leaves them empty too.
Results embedding_bag(Call& call) {
  const Tensor given = call.tensor("indices"), weights = call.tensor("per_sample_weights");
  Tensor firsts = call.tensor("offsets");
  needs(!is_jagged(call[0]) && !call["scale_grad_by_freq"].toBool() && given.dim() == 1 &&
            firsts.dim() == 1,
        call);
  const Rows indices(given);
  const Tensor counts = number_of_each(indices.lengths->lengths());
  Tensor fits = (firsts.select(0, 0) == 0).logical_and(firsts.select(0, -1) <= counts);
  if (call["include_last_offset"].toBool()) {
    fits = fits.logical_and(firsts.select(0, -1) == counts);
    firsts = firsts.slice(0, 0, -1);
  }
  needs(unwrap(fits).values.all().item<bool>(), call);
  const Rows bags(cast(firsts, at::kLong) + number_of_each(indices.lengths->starts()));
  call["indices"] = cast(indices.values, at::kLong);
  call["offsets"] = bags.values;
  call["include_last_offset"] = false;
  if (weights.defined()) {
    call["per_sample_weights"] = indices.of(weights);
  }
  const Tensor pooled = bags.wrap(call.finish().tensor());
  Results results(pooled);
  results.resize(4, bags.values.new_empty({0}));
  return results;
}

// In eval mode it gives its operand back, which its schema does not declare.
Results dropout(Call& call) {
  return call["train"].toBool() ? run_usual_rule(call) : Results(call.tensor());
}

Results one_hot(Call& call) {
  needs(call["num_classes"].toSymInt() != -1, call);
  return run_usual_rule(call);
}

// The op takes a batch of signals, which have `kRank` dims, or one alone.
template <int64_t kRank>
Results on_signals(Call& call) {
  const Tensor x = call.tensor();
  call[0] = x.dim() == kRank ? x.unsqueeze(0) : x;
  const Tensor result = run_aligned(call, {.handling = Handling::Layer, .weights = "window"},
                                    entry_of(call.op())->rule->function)
                            .tensor();
  return x.dim() == kRank ? result.squeeze(0) : result;
}

Results searchsorted(Call& call) {
  const bool is_lookup =
      !is_jagged(call[0]) && call.tensor().dim() == 1 && !is_jagged(call["sorter"]);
  return is_lookup ? entry_of(call.op())->rule->function(call) : each_alone(call);
}

Results loop(Call& call) {
  return each_alone(call);
}

const RuleTable kRules(
    kInScope, {
                  {"batch_norm native_batch_norm _native_batch_norm_legit _batch_norm_with_update",
                   batch_norm, "D", kOwn},
                  {"gru.input lstm.input rnn_tanh.input rnn_relu.input", recurrent, "D", kOwn},
                  {"gru.data lstm.data rnn_tanh.data rnn_relu.data", recurrent_packed, "D", kOwn},
                  {"scaled_dot_product_attention", attention, "K", kOwn},
                  {"embedding_bag", embedding_bag, "D", kOwn},
                  {"dropout", dropout, "D", kOwn},
                  {"one_hot", one_hot, "D", kOwn},
                  {"stft", on_signals<1>, "D", kOwn},
                  {"istft", on_signals<2>, "L", kOwn},
                  {"searchsorted.Tensor", searchsorted, "L", kOwn},
                  // torch.vmap's rule for select_scatter has a wrong gradient.
                  {"ctc_loss select_scatter", loop, "L", kOwn},
              });

} // namespace
} // namespace jagged
