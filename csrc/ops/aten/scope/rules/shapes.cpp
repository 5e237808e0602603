// Views whose rank, number or layout may differ from sequence to sequence.
#include "ops/aten/engine/write.h"
#include "ops/aten/helpers/broadcast.h"
#include "ops/aten/scope/hidden.h"

namespace jagged {
namespace {

Results squeeze(Call& call) {
  const Tensor x = call.tensor();
  const Dims named = call.dims(x.dim());
  Tensor result = x.alias();
  for (int64_t d = x.dim() - 1; d >= 0; --d) {
    const SymInt size = x.sym_size(d);
    const bool is_meant = call.find("dim") == nullptr || std::ranges::count(named, d) > 0;
    if (is_meant &&
        (is_ragged(size) ? agreed(to_check(values_of(size)) == 1, "it squeezes a ragged dim") != 0
                         : size == 1)) {
      Call one(c10::Dispatcher::singleton().findSchemaOrThrow("aten::squeeze", "dim"), {result, d});
      result = run_usual_rule(one).tensor();
    }
  }
  return result;
}

// The usual rule gives a sequence that runs out early empty pieces, where dense code has fewer.
Results split(Call& call) {
  const Call given = call;
  const int64_t dim = call.dim(call.tensor().dim());
  const bool is_counted = !call[1].isList();
  Results results = run_usual_rule(call);
  const SymInt last = results[0].toTensorVector().back().sym_size(dim);
  needs(!is_counted || !is_ragged(last) || raggedness_of(last)->facts().shortest > 0, given);
  return results;
}

// The values may lie in another order than the elements of the dense tensor do.
Results view(Call& call) {
  const Tensor x = call.tensor();
  const std::vector<SymInt> sizes =
      call[1].isTensor() ? call.tensor(1).sym_sizes().vec() : call[1].toSymIntVector();
  const Tensor result = (is_jagged(x) || !any_ragged(sizes) ? x : hidden(x)).reshape_symint(sizes);
  return !is_jagged(x) || shares_memory(result, x) || impl_of(result).origin()
             ? result
             : in_place_of_view(wrap(unwrap(result)), x, [sizes](const Tensor& whole) {
                 return whole.reshape_symint(sizes);
               });
}

// A ragged bound makes a dim ragged, also of a tensor that has no ragged dim yet.
Results slice(Call& call) {
  const Tensor x = call.tensor();
  if (!is_jagged(x) || !position_of(x).is_uniform() || !call.has_ragged_size()) {
    return run_usual_rule(call);
  }
  const int64_t dim = call.dim(x.dim()) + 1;
  call[0] = IValue();
  call["dim"] = dim;
  const Selector select = [call, dim](const Tensor& whole) {
    const Tensor rows = batch_first(whole);
    const Tensor taken =
        call.on(wrap(make_ragged(call.name(), rows, dim, rows.sym_size(0)))).tensor();
    Jagged copy = unwrap(taken.clone());
    copy.structure.batch = BatchPosition::hidden();
    return wrap(copy);
  };
  return in_place_of_view(select(x), x, select);
}

Results roll(Call& call) {
  if (!call["dims"].toListRef().empty()) {
    return run_usual_rule(call);
  }
  return call.tensor()
      .flatten()
      .roll_symint(call["shifts"].toSymIntVector(), 0)
      .reshape_as(call.tensor());
}

Results refuse(Call& call) {
  Scope::current()->refuse(c10::str(call.name(), " depends on how a tensor is stored"));
}

const RuleTable kRules(
    kInScope,
    {
        {"squeeze", squeeze, "V", kOwn},
        {"split unsafe_split chunk unsafe_chunk", split, "V", kOwn},
        {"view. view_as _unsafe_view", view, "V", kOwn},
        {"slice.Tensor narrow.", slice, "V", kOwn},
        {"roll", roll, "C", kOwn},
        {"as_strided as_strided_copy as_strided_scatter is_set_to values _nested_get_values "
         "_nested_get_offsets _nested_get_lengths _nested_get_max_seqlen _nested_get_min_seqlen "
         "to_padded_tensor nested_to_padded_tensor",
         refuse, "-", kOwn},
    });

} // namespace
} // namespace jagged
