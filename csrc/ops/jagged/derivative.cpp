#include "ops/jagged/derivative.h"

#include "core/tensor/wrap.h"
#include "core/tracing/front_end.h"

namespace jagged {
namespace {

namespace autograd = torch::autograd;
using torch::jit::Stack;

bool is_differentiable(const Tensor& tensor) {
  return tensor.defined() && (tensor.is_floating_point() || tensor.is_complex());
}

bool keeps(const Derivative& derivative, Keep what) {
  return (static_cast<int>(derivative.keep) & static_cast<int>(what)) != 0;
}

// A backward pass may run after the transform that saved the tensor has returned.
Tensor as_it_stands(const Tensor& x) {
  if (!x.defined() || !is_wrapper(x)) {
    return x;
  }
  const Tensor below = is_differentiable(x) ? without_dead_wrapper(x) : without_derivatives(x);
  return below.is_same(x) ? x : as_it_stands(below);
}

// The tensors on which the gradients depend, apart from the results.
std::vector<Tensor*> operands_of(Recorded& r) {
  std::vector<Tensor*> all{&r.grad, &r.second_grad};
  for (IValue& argument : r.arguments) {
    if (argument.isTensor()) {
      all.push_back(&argument.toTensor());
    }
  }
  std::erase_if(all, [](const Tensor* x) { return !is_differentiable(*x); });
  return all;
}

// The gradients of `inputs`, given those of the outputs that have one and that depend on them.
Gradients pull_back(const Gradients& outputs, const Gradients& grads, const Gradients& inputs,
                    bool creates_graph) {
  Gradients roots, seeds;
  for (size_t i = 0; i < std::min(outputs.size(), grads.size()); ++i) {
    if (outputs[i].defined() && outputs[i].requires_grad() && grads[i].defined()) {
      roots.push_back(outputs[i]);
      seeds.push_back(grads[i]);
    }
  }
  return roots.empty() ? Gradients(inputs.size())
                       : autograd::grad(roots, inputs, seeds, true, creates_graph, true);
}

// The derivative of a lazy derivative's gradients.
class SecondBackward final : public autograd::Node {
 public:
  SecondBackward(const Derivative& derivative, Recorded recorded)
      : derivative_(derivative), recorded_(std::move(recorded)) {
    autograd::edge_list edges;
    for (const Tensor* operand : operands_of(recorded_)) {
      edges.push_back(autograd::impl::gradient_edge(*operand));
      operands_.emplace_back(*operand, false);
    }
    set_next_edges(std::move(edges));
  }

  std::string name() const override { return "JaggedSecondBackward"; }

  autograd::variable_list apply(autograd::variable_list&& grads) override {
    const bool creates_graph = at::GradMode::is_enabled();
    const at::AutoGradMode recording(true);
    Recorded again = recorded_;
    again.is_differentiated = true;
    Gradients inputs;
    for (Tensor* operand : operands_of(again)) {
      *operand = inputs.emplace_back(as_input(as_it_stands(operands_[inputs.size()].unpack())));
    }
    return pull_back(derivative_.compute(again), grads, inputs, creates_graph);
  }

 private:
  Derivative derivative_;
  Recorded recorded_;
  std::vector<autograd::SavedVariable> operands_; // which checks that none has changed
};

Gradients gradients_of(const Derivative& derivative, Recorded r) {
  const std::vector<Tensor*> operands = operands_of(r);
  const auto has_other = [](const Tensor& x) { return has_other_derivative(x); };
  const bool has_others =
      std::ranges::any_of(operands, [&](const Tensor* x) { return has_other(*x); }) ||
      std::ranges::any_of(r.results, has_other);
  r.is_differentiated = has_others || (at::GradMode::is_enabled() && !derivative.is_lazy);
  if (r.is_differentiated || !at::GradMode::is_enabled()) {
    return derivative.compute(r);
  }
  Gradients gradients = [&] {
    const at::NoGradGuard no_grad;
    return derivative.compute(r);
  }();
  if (std::ranges::any_of(operands, [](const Tensor* x) { return records_gradient(*x); })) {
    r.results.clear();
    const auto node = make_node<SecondBackward>(derivative, std::move(r));
    for (Tensor& gradient : gradients) {
      if (gradient.defined()) {
        gradient = without_history(gradient);
        autograd::set_history(gradient, node);
      } else {
        node->add_input_metadata(autograd::Node::undefined_input());
      }
    }
  }
  return gradients;
}

std::vector<SymShape> shapes_of(const std::vector<IValue>& arguments) {
  std::vector<SymShape> shapes(arguments.size());
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (arguments[i].isTensor() && arguments[i].toTensor().defined()) {
      shapes[i] = concat({}, arguments[i].toTensor().sym_sizes());
    }
  }
  return shapes;
}

class PrimitiveBackward final : public autograd::Node {
 public:
  PrimitiveBackward(std::string op, Derivative derivative, std::vector<IValue> arguments)
      : op_(std::move(op)),
        derivative_(derivative),
        arguments_(std::move(arguments)),
        shapes_(shapes_of(arguments_)),
        inputs_(arguments_.size()) {
    autograd::edge_list edges(arguments_.size());
    const auto is_needed_by = [&](size_t other) {
      return keeps(derivative_, Keep::Factors) && arguments_[other].toTensor().requires_grad();
    };
    const std::array is_factor{is_needed_by(1), is_needed_by(0)};
    for (size_t i = 0; i < arguments_.size(); ++i) {
      if (arguments_[i].isTensor()) {
        const Tensor tensor = std::exchange(arguments_[i], Tensor()).toTensor();
        if (tensor.defined()) {
          edges[i] = autograd::impl::gradient_edge(tensor);
        }
        if (!is_differentiable(tensor) || keeps(derivative_, Keep::Inputs) ||
            (i < 2 && is_factor[i])) {
          inputs_[i] = autograd::SavedVariable(tensor, false);
        }
      }
    }
    set_next_edges(std::move(edges));
  }

  void attach(at::ArrayRef<IValue> results) {
    for (const IValue& result : results.slice(0, derivative_.has_second_result ? 2 : 1)) {
      autograd::set_history(result.toTensor(), getptr());
    }
  }
  // A saved result keeps its tangent, so it must have that by now.
  void save(at::ArrayRef<IValue> results) {
    for (size_t i = 0; keeps(derivative_, Keep::Results) && i < results.size(); ++i) {
      results_.emplace_back(results[i].toTensor(), i < num_inputs());
    }
  }

  std::string name() const override { return op_ + " backward"; }

  void release_variables() override {
    const std::scoped_lock lock(mutex_);
    std::ranges::for_each(inputs_, &autograd::SavedVariable::reset_data);
    std::ranges::for_each(results_, &autograd::SavedVariable::reset_data);
  }

  autograd::variable_list apply(autograd::variable_list&& grads) override {
    const std::scoped_lock lock(mutex_);
    TORCH_CHECK_NOT_IMPLEMENTED(derivative_.compute, op_, " is not differentiable");
    Gradients gradients;
    if (std::ranges::any_of(grads, &Tensor::defined)) {
      Recorded recorded{as_it_stands(grads[0]),
                        derivative_.has_second_result ? as_it_stands(grads[1]) : Tensor(),
                        arguments_, shapes_};
      for (size_t i = 0; i < arguments_.size(); ++i) {
        recorded.wanted.push_back(task_should_compute_output(i));
        if (arguments_[i].isTensor()) {
          recorded.arguments[i] = as_it_stands(inputs_[i].unpack());
        }
      }
      for (const auto& result : results_) {
        recorded.results.push_back(as_it_stands(result.unpack(getptr())));
      }
      gradients = gradients_of(derivative_, std::move(recorded));
    }
    gradients.resize(arguments_.size());
    return gradients;
  }

 private:
  std::string op_;
  Derivative derivative_;
  std::vector<IValue> arguments_;
  std::vector<SymShape> shapes_;
  std::vector<autograd::SavedVariable> inputs_, results_;
};

// The gradients are linear in those of the results. The tangents are the transpose of that map.
void set_tangents(const Derivative& derivative, const std::vector<IValue>& arguments,
                  at::ArrayRef<IValue> results) {
  Recorded r{{}, {}, arguments, shapes_of(arguments)};
  r.is_differentiated = true;
  Gradients tangents;
  bool is_recorded = false;
  for (IValue& argument : r.arguments) {
    const Tensor x = argument.isTensor() ? argument.toTensor() : Tensor();
    const Tensor tangent = tangents.emplace_back(x.defined() ? x._fw_grad(0) : Tensor());
    r.wanted.push_back(tangent.defined());
    if (x.defined()) {
      is_recorded |= records_gradient(x) || (tangent.defined() && records_gradient(tangent));
      argument = tangent.defined() ? x._fw_primal(0) : as_it_stands(x);
    }
  }
  for (const IValue& result : results) {
    r.results.push_back(as_it_stands(result.toTensor()));
  }
  const bool creates_graph = at::GradMode::is_enabled();
  const at::AutoGradMode recording(true);
  Gradients grads{r.grad = as_input(at::zeros_like(r.results[0]))};
  if (derivative.has_second_result) {
    grads.push_back(r.second_grad = as_input(at::zeros_like(r.results[1])));
  }
  const Gradients found = pull_back(derivative.compute(r), tangents, grads, creates_graph);
  const at::AutoGradMode as_before(creates_graph);
  for (size_t i = 0; i < found.size(); ++i) {
    const Tensor tangent = found[i].defined() ? found[i] : at::zeros_like(r.results[i]);
    results[i].toTensor()._set_fw_grad(
        (is_recorded ? tangent : without_history(tangent)).clone(at::MemoryFormat::Contiguous), 0,
        /*is_inplace_op=*/false);
  }
}

class AutogradKernel final : public c10::OperatorKernel {
 public:
  explicit AutogradKernel(Derivative derivative) : derivative_(derivative) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
    const c10::FunctionSchema& schema = op.schema();
    std::vector<IValue> flat;
    for (const IValue& argument : torch::jit::last(*stack, schema.arguments().size())) {
      if (argument.isTensorList()) {
        flat.insert(flat.end(), argument.toListRef().begin(), argument.toListRef().end());
      } else {
        flat.push_back(argument);
      }
    }
    bool recording = false, has_tangent = false;
    for (const IValue& argument : flat) {
      if (argument.isTensor()) {
        has_tangent = has_tangent || argument.toTensor()._fw_grad(0).defined();
        recording = recording || records_gradient(argument.toTensor());
      }
    }
    {
      const at::AutoDispatchBelowADInplaceOrView below;
      op.redispatchBoxed(keys & c10::after_ADInplaceOrView_keyset, stack);
    }
    if (!recording && !has_tangent) {
      return;
    }
    const auto results = torch::jit::last(*stack, schema.returns().size());
    TORCH_CHECK(results[0].isTensor(), schema.name(), " is not differentiable");
    if (!is_differentiable(results[0].toTensor())) {
      return;
    }
    TORCH_CHECK_NOT_IMPLEMENTED(!has_tangent || derivative_.compute, schema.name(),
                                " is not differentiable in forward mode");
    const std::vector<IValue> duals = has_tangent ? flat : std::vector<IValue>();
    const auto node =
        recording ? make_node<PrimitiveBackward>(schema.name(), derivative_, std::move(flat))
                  : nullptr;
    if (node) {
      node->attach(results);
    }
    if (has_tangent) {
      const auto work = [&] { set_tangents(derivative_, duals, results); };
      const FrontEnd* binding = front_end.load();
      binding != nullptr ? binding->unlocked(work) : work();
    }
    if (node) {
      node->save(results);
    }
  }

 private:
  Derivative derivative_;
};

} // namespace

torch::CppFunction autograd_kernel(Derivative derivative) {
  return torch::CppFunction::makeFromBoxedFunctor(std::make_unique<AutogradKernel>(derivative));
}

Tensor as_input(const Tensor& x) {
  // detach() would also cut the levels of torch.func below this one.
  Tensor own = x.requires_grad() ? x.alias() : x.clone();
  if (!own.requires_grad()) {
    own.unsafeGetTensorImpl()->set_requires_grad(true);
  }
  return own;
}

} // namespace jagged
