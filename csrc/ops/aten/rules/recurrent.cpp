// RNN, GRU and LSTM, through the form that ATen has for packed sequences: rows ordered by step.
#include "ops/aten/engine/rule.h"

namespace jagged {
namespace {

Results recurrent(Call& call) {
  const Tensor input = call.tensor();
  const bool batch_first = call["batch_first"].toBool();
  TORCH_CHECK(
      is_jagged(input) && input.dim() == 3 && position_of(input).is_at(batch_first ? 0 : 1) &&
          structure_of(input).dim == 1 && !structure_of(input).box,
      call.name(), ": the input must have shape ",
      batch_first ? "(batch, j, features)" : "(j, batch, features), as from transpose(0, 1)",
      ", but got ", input.sym_sizes());
  const Jagged x = unwrap(input);
  const Raggedness& rows = x.raggedness();
  rows.require_at_least(call.name(), 1);
  TORCH_CHECK(rows.facts().longest > 0, call.name(), ": the batch must not be empty");

  const Tensor order = rows.lengths().argsort(true, 0, true);
  const Tensor rank = order.argsort();
  const Tensor positions = rows.positions();
  const Tensor step_sizes = positions.bincount();
  const Tensor places = offsets_of(step_sizes).index_select(0, positions) + rows.spread(rank);
  const Tensor by_step =
      at::empty_like(places).index_copy_(0, places, iota(rows.row_count(), rows.device()));

  // (input, state, ..., batch_first) becomes (data, batch_sizes, state, ...).
  const auto sorted = [&](const Tensor& state) {
    TORCH_CHECK(state.dim() == 3 && state.sym_size(1) == x.batch(), call.name(),
                ": the state must have shape (layers, ", x.batch(), ", features), but got ",
                state.sym_sizes());
    return state.index_select(1, order);
  };
  torch::jit::Stack arguments{x.values.index_select(0, by_step), step_sizes.cpu(),
                              Results::of(call[1]).map(sorted)[0]};
  arguments.insert(arguments.end(), call.arguments().begin() + 2, call.arguments().end() - 1);
  Results results =
      Call(c10::Dispatcher::singleton().findSchemaOrThrow(call.schema().name().c_str(), "data"),
           std::move(arguments))
          .finish();
  results[0] = wrap({results.tensor().index_select(0, places), x.structure});
  for (size_t i = 1; i < results.size(); ++i) {
    results[i] = results.tensor(i).index_select(1, rank);
  }
  return results;
}

const RuleTable kRules("Recurrent layers", {{"gru.input lstm.input rnn_tanh.input rnn_relu.input",
                                             recurrent, "D", kOwn}});

} // namespace
} // namespace jagged
