#include "ops/aten/engine/forms.h"

namespace jagged {
namespace {

void copy_result(const Call& call, const Tensor& target, const Tensor& result, bool may_resize) {
  TORCH_CHECK(is_jagged(target) == is_jagged(result), call.name(), ": the result is ",
              is_jagged(result) ? "jagged" : "dense", " with shape ", result.sym_sizes(),
              ", and cannot be written to a tensor of shape ", target.sym_sizes());
  TORCH_CHECK(at::canCast(result.scalar_type(), target.scalar_type()), call.name(),
              ": the result type ", result.scalar_type(),
              " can't be cast to the desired output type ", target.scalar_type());
  bool fits = target.dim() == result.dim();
  for (int64_t d = 0; fits && d < target.dim(); ++d) {
    fits = is_ragged(target.sym_size(d)) ? is_ragged(result.sym_size(d))
                                         : target.sym_size(d) == result.sym_size(d);
  }
  if (!fits && may_resize && !is_jagged(target)) {
    target.resize__symint(result.sym_sizes());
  } else {
    TORCH_CHECK(fits, call.name(), ": the output must have the result's shape ", result.sym_sizes(),
                ", but has ", target.sym_sizes());
  }
  target.copy_(result);
}

} // namespace

Results run_form(Call& call, const c10::OperatorHandle& plain) {
  const auto& all = call.arguments();
  const auto inputs_end = all.begin() + std::ssize(plain.schema().arguments());
  Call computation(plain, {all.begin(), inputs_end});
  Results targets;
  if (inputs_end == all.end()) {
    targets.push_back(all[0]);
    // The plain op may save its input for backward, and that input is about to change.
    bool recording = false;
    computation.for_each_tensor(
        [&](const Tensor& tensor) { recording = recording || may_be_differentiated(tensor); });
    computation[0] = recording ? call.tensor().clone() : call.tensor();
  } else {
    targets.assign(inputs_end, all.end());
    call.for_each_tensor([&](const Tensor& tensor) {
      TORCH_CHECK(!records_gradient(tensor), call.name(),
                  "(): functions with out=... arguments don't support automatic differentiation, "
                  "but one of the arguments requires grad.");
    });
  }
  const Results results = computation.finish();
  for (size_t i = 0; i < targets.size(); ++i) {
    TORCH_CHECK_NOT_IMPLEMENTED(targets[i].isTensor(), call.name(),
                                ": a list of outputs is not supported with jagged tensors");
    copy_result(call, targets.tensor(i), results.tensor(i), inputs_end != all.end());
  }
  targets.resize(call.schema().returns().size());
  return targets;
}

} // namespace jagged
