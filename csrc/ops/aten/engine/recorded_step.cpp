#include "ops/aten/engine/recorded_step.h"

#include <c10/util/ScopeExit.h>

namespace jagged {
namespace {

using torch::jit::Stack;

constexpr int64_t kMostElementsKept = 1 << 14;

// Gives each generator its state. Returns the states that they had.
RandomState exchange_states(RandomState states) {
  for (auto& [generator, state] : states) {
    const std::scoped_lock lock(generator.mutex());
    generator.set_state(std::exchange(state, generator.get_state()));
  }
  return states;
}

} // namespace

RandomState random_state(const Stack& arguments) {
  std::optional<at::Generator> generator;
  for (const IValue& argument : arguments) {
    generator = argument.isGenerator() ? argument.toGenerator() : generator;
    visit_tensors(argument, [&](const Tensor& tensor) {
      if (!generator && !is_opaque(stored_elements(tensor)) &&
          (tensor.is_cpu() || tensor.is_cuda())) {
        generator = at::globalContext().defaultGenerator(tensor.device());
      }
    });
  }
  if (!generator) {
    return {};
  }
  const std::scoped_lock lock(generator->mutex());
  return {{*generator, generator->get_state()}};
}

RecordedStep::RecordedStep(Computation compute, Stack arguments, const Usage& usage,
                           c10::function_ref<TensorId(const Tensor&)> id_of, RandomState before)
    : writes(usage.written.any()),
      compute_(std::move(compute)),
      arguments_(std::move(arguments)),
      random_(std::move(before)) {
  const at::NoGradGuard no_grad;
  for (size_t i = 0; i < arguments_.size(); ++i) {
    replace_tensors(arguments_[i], [&](const Tensor& tensor) {
      Operand& operand = operands_.emplace_back();
      if (usage.templates[i]) {
        return is_jagged(tensor) ? impl_of(tensor).detached(c10::VariableVersion(0)) : tensor;
      }
      operand.id = id_of(tensor);
      if (operand.id != kNoId) {
        return structure_of(tensor).raggedness->offsets(); // any small tensor holds the place
      }
      operand.version = version_of(tensor);
      operand.requires_grad = tensor.requires_grad();
      if (const Tensor& all = stored_elements(tensor);
          !is_opaque(all) && !is_watched() && !all.unsafeGetTensorImpl()->is_wrapped_number()) {
        operand.elements = all.numel() <= kMostElementsKept ? all.clone() : Tensor();
        // Nothing else shows a change to an inference tensor, so it counts as changed.
        operand.version = all.is_inference() && !operand.elements.defined() ? -1 : operand.version;
      }
      return tensor;
    });
  }
}

std::vector<TensorId> RecordedStep::inputs() const {
  std::vector<TensorId> ids;
  std::ranges::transform(operands_, std::back_inserter(ids), &Operand::id);
  return ids;
}

bool RecordedStep::has_changed(const Tensor& tensor, const Operand& then) {
  const Tensor& now = stored_elements(tensor);
  return version_of(tensor) != then.version || tensor.requires_grad() != then.requires_grad ||
         (then.elements.defined() &&
          !(now.is_same_size(then.elements) && now.dtype() == then.elements.dtype() &&
            now.allclose(then.elements, 0, 0, /*equal_nan=*/true)));
}

Results RecordedStep::run(const Replacements& made) const {
  Stack arguments = arguments_;
  auto operand = operands_.begin();
  for (IValue& argument : arguments) {
    replace_tensors(argument, [&](const Tensor& kept) {
      const Operand& then = *operand++;
      TORCH_CHECK(!then.version || !has_changed(kept, then), "an operand has changed");
      return then.id == kNoId ? kept : made.at(then.id);
    });
  }
  std::optional<c10::InferenceMode> inference;
  if (inference_mode_ != c10::InferenceMode::is_enabled()) {
    inference.emplace(inference_mode_);
  }
  const at::AutoGradMode grad(grad_mode_);
  const auto keys = c10::impl::tls_local_dispatch_key_set();
  const c10::impl::ForceDispatchKeyGuard autocast(
      keys.included_, (keys.excluded_ - c10::autocast_dispatch_keyset) | autocast_off_);
  const auto restore = c10::make_scope_exit(
      [hooks = at::SavedTensorDefaultHooks::get_tls_state(), states = exchange_states(random_)] {
        at::SavedTensorDefaultHooks::set_tls_state(hooks);
        exchange_states(states);
      });
  at::SavedTensorDefaultHooks::set_tls_state(saving_hooks_);
  return compute_(std::move(arguments));
}

} // namespace jagged
