#include "ops/aten/engine/run_aligned.h"

#include "ops/aten/engine/align.h"
#include "ops/aten/engine/write.h"

namespace jagged {
namespace {

// A call's tensors by their roles.
class Roles {
 public:
  Roles(Call& call, const Facts& facts) : call_(call) {
    for (size_t i = 0; const c10::Argument& argument : call.schema().arguments()) {
      IValue& value = call.arguments()[i++];
      const bool is_weight = is_listed(argument.name(), facts.weights);
      visit_tensors(
          value, [&](const Tensor& tensor) { (is_weight ? weights : operands).push_back(tensor); });
      if (!is_weight) {
        places_.push_back(&value);
      }
    }
  }

  void map_operands(c10::function_ref<Tensor(const Tensor&)> f) const {
    for (IValue* place : places_) {
      replace_tensors(*place, f);
    }
  }

  void require_batch_first(at::TensorList tensors) const {
    for (const Tensor& tensor : tensors) {
      TORCH_CHECK_NOT_IMPLEMENTED(!has_hidden_batch(tensor), call_.name(),
                                  ": not supported on a tensor of shape ", tensor.sym_sizes(),
                                  " that was made from a ragged size alone. Add a batch dim with "
                                  "[None].expand(batch, ...)");
      TORCH_CHECK_NOT_IMPLEMENTED(!is_jagged(tensor) || position_of(tensor).is_first(),
                                  call_.name(), ": the batch dim must be first, but is dim ",
                                  position_of(tensor).dim(), " of shape ", tensor.sym_sizes(),
                                  ". Move it with movedim");
    }
  }

  std::vector<Tensor> operands, weights;

 private:
  Call& call_;
  std::vector<IValue*> places_;
};

bool any_jagged(at::TensorList tensors) {
  return std::ranges::any_of(tensors, [](const Tensor& tensor) { return is_jagged(tensor); });
}

// The rule, or the op itself if the jagged operands were all uniform and are now dense.
Results run_rule_or_op(Call& call, RuleFunction function) {
  bool jagged = false;
  call.for_each_tensor([&](const Tensor& tensor) { jagged = jagged || is_jagged(tensor); });
  if (jagged) {
    return function(call);
  }
  TORCH_CHECK_NOT_IMPLEMENTED(!call.has_ragged_size(), call.name(),
                              ": a ragged size needs a tensor with a ragged dim");
  const ReplayViews replay;
  return call.finish();
}

// A tensor of no dims does not widen the dtype of others in its category. Once aligned it has dims,
// and would.
void keep_scalar_promotion(Roles& roles, int64_t rank) {
  const auto category = [](at::ScalarType dtype) {
    return dtype == at::kBool                 ? 0
           : at::isIntegralType(dtype, false) ? 1
           : at::isComplexType(dtype)         ? 3
                                              : 2;
  };
  at::ScalarType widest = at::kBool;
  for (const Tensor& operand : roles.operands) {
    widest = operand.dim() > 0 ? at::promote_types(widest, operand.scalar_type()) : widest;
  }
  const at::Device device = std::ranges::find_if(roles.operands, has_hidden_batch)->device();
  roles.map_operands([&](const Tensor& operand) {
    if (operand.dim() > 0 || operand.unsafeGetTensorImpl()->is_wrapped_number()) {
      return operand;
    }
    if (!is_jagged(operand)) {
      return rank == 0 ? operand.to(device).unsqueeze(0) : operand;
    }
    return category(operand.scalar_type()) == category(widest) ? cast(operand, widest) : operand;
  });
}

// Renumbers the arguments that name dims. Returns the dims as they were given.
Dims renumber(Call& call, const Facts& facts, const Alignment& alignment) {
  Dims named;
  for (const std::string_view name : names_in(facts.dims)) {
    if (IValue* value = call.find(name); value != nullptr && !value->isNone()) {
      Dims dims = call.dims(alignment.rank(), name);
      named.append(dims);
      for (int64_t& d : dims) {
        d = alignment.position().stored_dim(d);
      }
      *value = value->isList() ? IValue(at::IntArrayRef(dims)) : IValue(dims[0]);
    }
  }
  return named;
}

// What an op returns as a view of `x` must pass writes on to it, also where a rule gave a dense
// copy.
Tensor as_view_of(const Tensor& result, const Tensor& x, const std::optional<Call>& call) {
  if (!is_opaque(impl_of(x).values()) && shares_memory(result, x)) {
    impl_of(result).set_origin(impl_of(x).origin());
    return result;
  }
  const Tensor copy = wrap(unwrap(result));
  return call ? in_place_of_view(copy, x,
                                 [call](const Tensor& other) { return call->on(other).tensor(); })
              : read_only(copy, "an op that gives several views");
}

Results run_in_place(Call& call, const Roles& roles, const Alignment& alignment,
                     RuleFunction function) {
  const Tensor& target = roles.operands[0];
  TORCH_CHECK(target.dim() == alignment.rank(), call.name(), ": a result of ", alignment.rank(),
              " dims cannot be written to a tensor of shape ", target.sym_sizes());
  TORCH_CHECK(
      has_hidden_batch(target) == alignment.position().is_hidden(), call.name(),
      has_hidden_batch(target)
          ? ": cannot write a batch into a tensor that was made from a ragged size alone"
          : ": cannot write a value for each sequence into a dense tensor with no batch dim",
      ", of shape ", target.sym_sizes());
  if (is_jagged(target) && position_of(target).is_uniform()) {
    write_into(target, [&](const Jagged& rows) {
      call[0] = rows.values;
      run_rule_or_op(call, function);
    });
  } else {
    run_rule_or_op(call, function);
  }
  return target;
}

bool makes_new_tensors(const Call& call) {
  return !call.schema().is_mutable() &&
         std::ranges::all_of(call.schema().returns(), [](const c10::Argument& result) {
           return result.alias_info() == nullptr &&
                  result.type()->kind() == c10::TypeKind::TensorType;
         });
}

Results run_broadcasting(Call& call, const Facts& facts, RuleFunction function, Roles& roles) {
  // An op along a dim matches its operands dim by dim, so no dense one can bring a batch.
  const bool takes_dims = *facts.dims != 0;
  const int64_t last_dims = facts.last_dims != nullptr ? facts.last_dims(call) : 0;
  const Alignment alignment(call.name(), roles.operands,
                            takes_dims ? std::numeric_limits<int>::max() : last_dims,
                            facts.compares);
  const BatchPosition position = alignment.position();
  const bool any_hidden = std::ranges::any_of(roles.operands, has_hidden_batch);
  if (position.is_first() && !any_hidden) {
    return function(call);
  }
  if (any_jagged(roles.weights) && !position.is_first()) {
    roles.require_batch_first(roles.operands);
  }
  TORCH_CHECK_NOT_IMPLEMENTED(alignment.rank() - last_dims > std::max<int64_t>(position.dim(), -1),
                              call.name(), ": it works on the last ", last_dims,
                              " dims, which must exist and not hold the batch, but got shape ",
                              roles.operands[0].sym_sizes());

  std::optional<Call> as_given;
  if (call.returns_view() &&
      call.schema().returns()[0].type()->isSubtypeOf(*c10::TensorType::get())) {
    as_given.emplace(call)[0] = IValue();
  }
  const Dims dims = renumber(call, facts, alignment);
  if (takes_dims && dims.empty()) { // the op is over all dims
    if (!facts.drops_dims) {
      roles.require_batch_first(roles.operands);
    }
    return function(call);
  }
  const bool names_batch = std::ranges::count(dims, position.dim()) > 0;
  TORCH_CHECK_NOT_IMPLEMENTED(
      !names_batch || !any_hidden, call.name(),
      ": along the batch dim, no operand may be made from a ragged size alone. Give it a batch dim "
      "with expand");
  if (any_hidden && !takes_dims) {
    keep_scalar_promotion(roles, alignment.rank());
  }
  const bool needs_no_views =
      Scope::current() != nullptr && position.is_hidden() && makes_new_tensors(call);
  roles.map_operands([&](const Tensor& given) {
    if (needs_no_views && is_jagged(given) && given.dim() == alignment.rank()) {
      return reading_batch_first(given);
    }
    const Tensor operand = given.dim() > alignment.rank() ? given : alignment.operand(given);
    if (!takes_dims || is_jagged(given) || operand.dim() <= alignment.rank()) {
      return operand;
    }
    return operand.expand_symint(concat({alignment.batch()}, given.sym_sizes()));
  });
  if (call.writes(0)) {
    return run_in_place(call, roles, alignment, function);
  }

  const bool returns_view = call.returns_view();
  const int64_t rank = alignment.rank() + position.hidden_dims();
  return run_rule_or_op(call, function).map([&](const Tensor& result) {
    if (result.dim() == 0) { // such as a loss that has been reduced
      TORCH_CHECK_NOT_IMPLEMENTED(
          !position.is_hidden() || known_equal(alignment.batch(), 1), call.name(),
          ": the result would differ for each sequence, but no operand has a batch dim. Add one "
          "with [None].expand(batch, ...)");
      return result;
    }
    const bool dropped = facts.drops_dims && result.dim() < rank;
    if (dropped && names_batch) {
      return result;
    }
    if (needs_no_views && (!is_jagged(result) || !impl_of(result).origin())) {
      return new_with_batch_hidden(result);
    }
    // Only a jagged result can pass on its writes, so a view stays one even in a batch of one.
    return returns_view && position.is_hidden() && !is_jagged(result)
               ? as_view_of(as_uniform(result), roles.operands[0], as_given)
               : with_batch_at(result, dropped ? position.after_remove(dims) : position);
  });
}

// Each item of dim 0, in each sequence, is an item of the op's batch.
Results run_on_items(Call& call, RuleFunction function) {
  const Tensor given = call.tensor();
  const SymInt batch = structure_of(given).raggedness->batch(), items = given.sym_size(0);
  if (is_ragged(items)) {
    const Jagged x = unwrap(given);
    TORCH_CHECK_NOT_IMPLEMENTED(!x.structure.box && !call.has_ragged_size(), call.name(),
                                ": with a ragged dim 0, no other size may be ragged");
    return call.on(x.values).map([&](const Tensor& values) { return wrap({values, x.structure}); });
  }
  if (known_equal(items, 1)) {
    call[0] = with_real_batch(given, 0);
    return run_rule_or_op(call, function).map(with_batch_of_one);
  }
  TORCH_CHECK_NOT_IMPLEMENTED(!call.has_ragged_size(), call.name(),
                              ": a ragged size needs a dim 0 of size 1");
  call[0] = batch_first(given).flatten(0, 1);
  return run_rule_or_op(call, function).map([&](const Tensor& result) {
    return with_batch_at(result.unflatten_symint(0, {batch, items}), BatchPosition::hidden());
  });
}

// The op takes dim 0 for its batch. A hidden operand must show a dim there.
Results run_on_dim_zero(Call& call, const Facts& facts, RuleFunction function, const Roles& roles) {
  const auto shows_batch = [](const Tensor& x) { return is_jagged(x) && !has_hidden_batch(x); };
  const auto shown = std::ranges::find_if(roles.operands, shows_batch);
  const auto hidden = std::ranges::find_if(roles.operands, has_hidden_batch);
  const auto has_one_item = [](const Tensor& x) {
    return x.dim() > 0 && is_number(x.sym_size(0), 1);
  };
  const bool stays_hidden = shown == roles.operands.end();
  if (Scope::current() != nullptr && stays_hidden && facts.handling == Handling::Layer &&
      roles.operands.size() == 1 && is_jagged(call[0]) && hidden->dim() > 1 && !call.writes(0)) {
    return run_on_items(call, function);
  }
  if (hidden == roles.operands.end() || call.writes(0) ||
      (stays_hidden &&
       (facts.handling == Handling::Batch || !std::ranges::all_of(roles.operands, has_one_item)))) {
    roles.require_batch_first(roles.operands);
    return function(call);
  }
  const SymInt batch = structure_of(*hidden).raggedness->batch();
  roles.map_operands([&](const Tensor& x) {
    if (!has_hidden_batch(x)) {
      roles.require_batch_first(x);
      return stays_hidden ? x.expand_symint(concat({batch}, x.sym_sizes().slice(1))) : x;
    }
    const int64_t rank = stays_hidden ? x.dim() : std::max(x.dim(), shown->dim());
    return Alignment(call.name(), rank, kFirst, batch).operand(x);
  });
  return run_rule_or_op(call, function).map([&](const Tensor& result) {
    return stays_hidden ? with_batch_at(result.unsqueeze(1), BatchPosition::hidden()) : result;
  });
}

} // namespace

Results run_aligned(Call& call, const Facts& facts, RuleFunction function) {
  if (facts.handling == Handling::Own || facts.takes_any_structure()) {
    return function(call);
  }
  Roles roles(call, facts);
  roles.require_batch_first(roles.weights);
  if (!any_jagged(roles.operands)) {
    return function(call);
  }
  return facts.handling == Handling::Aligned ? run_broadcasting(call, facts, function, roles)
                                             : run_on_dim_zero(call, facts, function, roles);
}

} // namespace jagged
