#include "plan/plan.h"

#include <ATen/ScalarOps.h>
#include <c10/util/generic_math.h>

namespace jagged::plan {
namespace {

int64_t number_in(const IValue& value) {
  return value.isBool() ? static_cast<int64_t>(value.toBool()) : value.toInt();
}

int64_t computed(Arithmetic arithmetic, const IValue& first, int64_t b) {
  if (first.isTensor()) {
    const Tensor& x = first.toTensor();
    return arithmetic == Arithmetic::Size     ? x.size(b)
           : arithmetic == Arithmetic::Stride ? x.stride(b)
                                              : x.storage_offset();
  }
  const int64_t a = number_in(first);
  switch (arithmetic) {
    case Arithmetic::Add:
      return a + b;
    case Arithmetic::Multiply:
      return a * b;
    case Arithmetic::FloorDivide:
    case Arithmetic::Remainder: {
      TORCH_CHECK(b != 0, "a plan divides a size by zero");
      const int64_t quotient = c10::div_floor_integer(a, b);
      return arithmetic == Arithmetic::Remainder ? a - quotient * b : quotient;
    }
    case Arithmetic::Least:
      return std::min(a, b);
    case Arithmetic::Most:
      return std::max(a, b);
    case Arithmetic::Equal:
      return static_cast<int64_t>(a == b);
    case Arithmetic::Less:
      return static_cast<int64_t>(a < b);
    default:
      return a;
  }
}

template <class Item>
IValue list_of(const std::vector<Operand>& items, std::span<const IValue> slots) {
  c10::List<Item> list;
  list.reserve(items.size());
  for (const Operand& item : items) {
    list.push_back(item.value(slots).to<Item>());
  }
  return list;
}

} // namespace

IValue Operand::value(std::span<const IValue> slots) const {
  const IValue& plain = slot ? slots[*slot] : constant;
  switch (form) {
    case Form::AsTensor:
      return plain.isScalar() ? IValue(at::native::wrapped_scalar_tensor(plain.toScalar())) : plain;
    case Form::Ints:
      return list_of<int64_t>(items, slots);
    case Form::Floats:
      return list_of<double>(items, slots);
    case Form::Bools:
      return list_of<bool>(items, slots);
    case Form::Tensors:
      return list_of<Tensor>(items, slots);
    case Form::OptionalTensors:
      return list_of<OptionalTensor>(items, slots);
    default:
      return plain;
  }
}

void Operand::settle() {
  if (!slot && std::ranges::none_of(items, [](const Operand& item) { return !!item.slot; })) {
    *this = {.constant = value({})};
  }
}

void Plan::note_use(const Operand& operand) {
  if (operand.slot) {
    last_uses_.at(*operand.slot) = steps_.size();
  }
  for (const Operand& item : operand.items) {
    note_use(item);
  }
}

int64_t Plan::append(Step step) {
  for (Operand& argument : step.arguments) {
    argument.settle();
    note_use(argument);
  }
  step.first_result = std::ssize(last_uses_);
  last_uses_.insert(last_uses_.end(), step.results, steps_.size());
  return steps_.emplace_back(std::move(step)).first_result;
}

int64_t Plan::call(const c10::OperatorHandle& op, std::vector<Operand> arguments, int64_t results) {
  return append({.op = op, .arguments = std::move(arguments), .results = results});
}

int64_t Plan::compute(Arithmetic arithmetic, Operand a, Operand b) {
  return append(
      {.arithmetic = arithmetic, .arguments = {std::move(a), std::move(b)}, .results = 1});
}

void Plan::finish(std::vector<int64_t> outputs) {
  outputs_ = std::move(outputs);
  for (const int64_t slot : outputs_) {
    last_uses_.at(slot) = steps_.size();
  }
  for (int64_t slot = 0; slot < std::ssize(last_uses_); ++slot) {
    if (last_uses_[slot] < steps_.size()) {
      steps_[last_uses_[slot]].freed.push_back(slot);
    }
  }
}

void Plan::run_op(const Step& step, torch::jit::Stack& stack, std::span<IValue> slots) {
  for (const Operand& argument : step.arguments) {
    stack.push_back(argument.value(slots));
  }
  step.op->callBoxed(stack); // NOLINT(bugprone-unchecked-optional-access)
  int64_t count = 0;
  for (const IValue& result : stack) {
    for (const IValue& item : result.isList() ? result.toListRef() : at::ArrayRef(result)) {
      if (count++ < step.results) {
        slots[step.first_result + count - 1] = item;
      }
    }
  }
  TORCH_CHECK(count == step.results, "a plan expected ", step.results, " results, but got ", count);
  stack.clear();
}

std::optional<std::vector<IValue>> Plan::run(at::TensorList inputs) const {
  TORCH_CHECK(std::ssize(inputs) == inputs_, "a plan takes ", inputs_, " inputs, but got ",
              inputs.size());
  const at::AutoDispatchBelowAutograd no_history;
  std::vector<IValue> slots(inputs.begin(), inputs.end());
  slots.resize(last_uses_.size());
  torch::jit::Stack stack;
  bool has_begun = false;
  for (const Step& step : steps_) {
    if (step.op) {
      has_begun = true;
      run_op(step, stack, slots);
    } else {
      const int64_t result = computed(step.arithmetic, step.arguments[0].value(slots),
                                      number_in(step.arguments[1].value(slots)));
      if (step.arithmetic == Arithmetic::Require && result == 0) {
        TORCH_CHECK(!has_begun, "the plan assumed other sizes");
        return std::nullopt;
      }
      slots[step.first_result] = result;
    }
    for (const int64_t slot : step.freed) {
      slots[slot] = IValue();
    }
  }
  std::vector<IValue> results;
  results.reserve(outputs_.size());
  for (const int64_t slot : outputs_) {
    results.push_back(slots[slot]);
  }
  return results;
}

} // namespace jagged::plan
