// RNN, GRU and LSTM, through the form that ATen has for packed sequences: rows ordered by step.
#include "ops/aten/engine/rule.h"

#include <set>

namespace jagged {
namespace {

// The packed form reads its step sizes from memory, which the wrappers of torch.func hide. So the
// sequences of each length go through the dense form together.
Results by_length(Call& call, const Jagged& x) {
  const Raggedness& rows = x.raggedness();
  const auto lengths = numbers(rows.facts().lengths);
  std::vector<Tensor> members, places;
  std::vector<std::vector<Tensor>> parts(call.schema().returns().size());
  for (const int64_t length : std::set(lengths.begin(), lengths.end())) {
    const Tensor own = members.emplace_back((rows.lengths() == length).nonzero().squeeze(1));
    places.push_back(
        (rows.starts().index_select(0, own).unsqueeze(1) + iota(length, rows.device())).flatten());
    torch::jit::Stack arguments(call.arguments().begin(), call.arguments().end());
    arguments[0] = x.values.index_select(0, places.back()).unflatten(0, {-1, length});
    arguments[1] = Results::of(call[1]).map(
        [&](const Tensor& state) { return state.index_select(1, own); })[0];
    arguments.back() = true; // batch_first
    const Results results = Call(call.op(), std::move(arguments)).finish();
    for (size_t i = 0; i < parts.size(); ++i) {
      parts[i].push_back(i == 0 ? results.tensor().flatten(0, 1) : results.tensor(i));
    }
  }
  Results results =
      wrap({at::cat(parts[0]).index_select(0, at::cat(places).argsort()), x.structure});
  for (size_t i = 1; i < parts.size(); ++i) {
    results.push_back(at::cat(parts[i], 1).index_select(1, at::cat(members).argsort()));
  }
  return results;
}

Results by_step(Call& call, const Jagged& x) {
  const Raggedness& rows = x.raggedness();
  const Tensor order = rows.lengths().argsort(true, 0, true);
  const Tensor rank = order.argsort();
  const Tensor positions = rows.positions();
  const Tensor step_sizes = positions.bincount();
  const Tensor places = offsets_of(step_sizes).index_select(0, positions) + rows.spread(rank);
  const Tensor in_steps =
      at::empty_like(places).index_copy_(0, places, iota(rows.row_count(), rows.device()));

  // (input, state, ..., batch_first) becomes (data, batch_sizes, state, ...).
  const auto sorted = [&](const Tensor& state) { return state.index_select(1, order); };
  torch::jit::Stack arguments{x.values.index_select(0, in_steps), step_sizes.cpu(),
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
  Results::of(call[1]).map([&](const Tensor& state) {
    TORCH_CHECK(state.dim() == 3 && state.sym_size(1) == x.batch(), call.name(),
                ": the state must have shape (layers, ", x.batch(), ", features), but got ",
                state.sym_sizes());
    return state;
  });
  return is_in_transform() ? by_length(call, x) : by_step(call, x);
}

const RuleTable kRules("Recurrent layers", {{"gru.input lstm.input rnn_tanh.input rnn_relu.input",
                                             recurrent, "D", kOwn}});

} // namespace
} // namespace jagged
