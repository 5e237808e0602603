#include "ops/aten/engine/call.h"

namespace jagged {
namespace {

bool holds_tensors(const IValue& value) {
  return value.isList() && std::ranges::any_of(value.toListRef(), &IValue::isTensor);
}

} // namespace

void replace_tensors(IValue& value, c10::function_ref<Tensor(const Tensor&)> f) {
  if (value.isTensor() && value.toTensor().defined()) {
    value = f(value.toTensor());
  } else if (holds_tensors(value)) {
    c10::impl::GenericList list(value.toList().elementType());
    for (IValue item : value.toListRef()) {
      replace_tensors(item, f);
      list.push_back(std::move(item));
    }
    value = list;
  }
}

void visit_items(const IValue& list, c10::function_ref<void(const Tensor&)> f) {
  for (const IValue& item : list.toListRef()) {
    if (item.isTensor() && item.toTensor().defined()) {
      f(item.toTensor());
    }
  }
}

Results Results::map(c10::function_ref<Tensor(const Tensor&)> f) && {
  for (IValue& value : *this) {
    replace_tensors(value, f);
  }
  return std::move(*this);
}

void Call::serve(const c10::OperatorHandle& op, torch::jit::Stack* stack,
                 c10::function_ref<Results(Call&)> f) {
  const size_t count = op.schema().arguments().size();
  const bool alone = stack->size() == count;
  Call call(op, alone ? std::move(*stack) : torch::jit::pop(*stack, count));
  Results results = f(call);
  if (alone) {
    *stack = std::move(results);
  } else {
    stack->insert(stack->end(), results.begin(), results.end());
  }
}

std::string_view Call::name() const {
  const std::string_view full = schema().name();
  return full.substr(full.find("::") + 2);
}

bool Call::writes(size_t index) const {
  const c10::AliasInfo* alias = schema().arguments()[index].alias_info();
  return alias != nullptr && alias->isWrite();
}

bool Call::returns_view() const {
  const auto& declared = schema().arguments();
  return !declared.empty() && declared[0].alias_info() != nullptr && !writes(0);
}

IValue* Call::find(std::string_view argument) {
  const auto& declared = schema().arguments();
  const auto found = std::ranges::find(declared, argument, &c10::Argument::name);
  return found == declared.end() ? nullptr : &arguments_[found - declared.begin()];
}

IValue& Call::operator[](std::string_view argument) {
  IValue* value = find(argument);
  TORCH_CHECK_NOT_IMPLEMENTED(value, op_.operator_name(),
                              " has no rule for jagged tensors: it lacks an argument named ",
                              argument);
  return *value;
}

Tensor Call::tensor(std::string_view argument) {
  return get<Tensor>(argument).value_or(Tensor());
}

int64_t Call::dim(int64_t rank, std::string_view argument) {
  return c10::maybe_wrap_dim((*this)[argument].toInt(), rank);
}

Dims Call::dims(int64_t rank, std::string_view argument) {
  const IValue* value = find(argument);
  Dims dims = value == nullptr || value->isNone() ? Dims()
              : value->isList()                   ? value->toDimVector()
                                                  : Dims{value->toInt()};
  for (int64_t& d : dims) {
    d = c10::maybe_wrap_dim(d, rank);
  }
  return dims;
}

void Call::map_tensors(c10::function_ref<Tensor(const Tensor&)> f) {
  for (IValue& value : arguments_) {
    replace_tensors(value, f);
  }
}

void Call::map_ragged_sizes(c10::function_ref<SymInt(const SymInt&)> f) {
  for (IValue& value : arguments_) {
    if (value.isSymInt() && is_ragged(value.toSymInt())) {
      value = f(value.toSymInt());
    } else if (value.isSymIntList()) {
      std::vector<SymInt> sizes = value.toSymIntVector();
      for (SymInt& size : sizes) {
        size = is_ragged(size) ? f(size) : size;
      }
      value = SymIntArrayRef(sizes);
    }
  }
}

bool Call::has_ragged_size() const {
  const auto is_one = [](const IValue& value) {
    return value.isSymInt() && is_ragged(value.toSymInt());
  };
  return std::ranges::any_of(arguments_, [&](const IValue& value) {
    return value.isList() ? std::ranges::any_of(value.toListRef(), is_one) : is_one(value);
  });
}

Results Call::finish() {
  Results results;
  results.swap(arguments_);
  op_.callBoxed(results);
  return results;
}

Results Call::on(const Tensor& first) const {
  Call other = *this;
  other[0] = first;
  return other.finish();
}

Results decompose(Call& call) {
  Results results;
  results.swap(call.arguments());
  call.op().callBoxedForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd, results);
  return results;
}

void refuse_dim(const Call& call, std::string_view which) {
  TORCH_CHECK_NOT_IMPLEMENTED(false, call.name(), ": not supported along the ", which,
                              " of a jagged tensor");
}

} // namespace jagged
