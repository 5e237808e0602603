#include "plan/plan.h"

#include "kernels/cpu/team.h"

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
  const auto library = op.operator_name().getNamespace();
  const auto& declared = op.schema().arguments();
  const c10::AliasInfo* alias = declared.empty() ? nullptr : declared[0].alias_info();
  return append({.op = op,
                 .arguments = std::move(arguments),
                 .results = results,
                 .is_ours = library == "jagged",
                 .is_atens = library == "aten",
                 .is_view = alias != nullptr && !alias->isWrite()});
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

// One call of a plan.
class Plan::Run {
 public:
  Run(std::span<const Step> steps, std::span<IValue> slots) : rest_(steps), slots_(slots) {}

  // False if the inputs break a requirement.
  bool to_the_end() {
    while (!rest_.empty() && is_met_) {
      if (rest_[0].is_ours && suits_team(rest_[0]) && largest_operand(rest_[0]) >= kLargeWeight) {
        kernels::cpu::with_team([&] {
          while (!rest_.empty() && is_met_ && suits_team(rest_[0])) {
            take_step();
          }
        });
      } else {
        take_step();
      }
    }
    return is_met_;
  }

 private:
  static constexpr int64_t kLargeWeight = 1 << 16, kFewInputs = 1 << 18, kSerialInAten = 1 << 14;

  // Its elements. A tensor on another device counts as too large for anything.
  int64_t largest_in(const Operand& operand) const {
    const IValue& value = operand.slot ? slots_[*operand.slot] : operand.constant;
    int64_t most = 0;
    for (const IValue& item : value.isList() ? value.toListRef() : at::ArrayRef(value)) {
      if (item.isTensor() && item.toTensor().defined()) {
        const Tensor& x = item.toTensor();
        most = std::max(most, x.is_cpu() ? x.numel() : std::numeric_limits<int64_t>::max());
      }
    }
    for (const Operand& item : operand.items) {
      most = std::max(most, largest_in(item));
    }
    return most;
  }

  int64_t largest_operand(const Step& step) const {
    int64_t most = 0;
    for (const Operand& argument : step.arguments) {
      most = std::max(most, largest_in(argument));
    }
    return most;
  }

  // Whether the step is short, and loses nothing if ATen gets only one thread.
  bool suits_team(const Step& step) const {
    return !step.op || step.is_view ||
           (step.is_ours && !step.arguments.empty() &&
            largest_in(step.arguments[0]) <= kFewInputs) ||
           (step.is_atens && largest_operand(step) <= kSerialInAten);
  }

  void take_step() {
    const Step& step = rest_[0];
    rest_ = rest_.subspan(1);
    if (step.op) {
      has_begun_ = true;
      call(*step.op, step);
    } else {
      const int64_t result = computed(step.arithmetic, step.arguments[0].value(slots_),
                                      number_in(step.arguments[1].value(slots_)));
      is_met_ = step.arithmetic != Arithmetic::Require || result != 0;
      TORCH_CHECK(is_met_ || !has_begun_, "the plan assumed other sizes");
      slots_[step.first_result] = result;
    }
    for (const int64_t slot : step.freed) {
      slots_[slot] = IValue();
    }
  }

  void call(const c10::OperatorHandle& op, const Step& step) {
    for (const Operand& argument : step.arguments) {
      stack_.push_back(argument.value(slots_));
    }
    op.callBoxed(stack_);
    int64_t count = 0;
    for (const IValue& result : stack_) {
      for (const IValue& item : result.isList() ? result.toListRef() : at::ArrayRef(result)) {
        if (count++ < step.results) {
          slots_[step.first_result + count - 1] = item;
        }
      }
    }
    TORCH_CHECK(count == step.results, "a plan expected ", step.results, " results, but got ",
                count);
    stack_.clear();
  }

  std::span<const Step> rest_;
  std::span<IValue> slots_;
  torch::jit::Stack stack_;
  bool has_begun_ = false, is_met_ = true;
};

std::optional<std::vector<IValue>> Plan::run(at::TensorList inputs) const {
  TORCH_CHECK(std::ssize(inputs) == inputs_, "a plan takes ", inputs_, " inputs, but got ",
              inputs.size());
  const at::AutoDispatchBelowAutograd no_history;
  std::vector<IValue> slots(inputs.begin(), inputs.end());
  slots.resize(last_uses_.size());
  if (!Run(steps_, slots).to_the_end()) {
    return std::nullopt;
  }
  std::vector<IValue> results;
  results.reserve(outputs_.size());
  for (const int64_t slot : outputs_) {
    results.push_back(slots[slot]);
  }
  return results;
}

} // namespace jagged::plan
