// The boxed arguments and results of an op.
#pragma once

#include "core/layout/ragged_size.h"
#include "core/tensor/wrap.h"

namespace jagged {

// The results of an op, boxed.
struct Results : torch::jit::Stack {
  Results() = default;
  // NOLINTBEGIN(google-explicit-constructor): rules return plain values
  Results(Tensor tensor) { emplace_back(std::move(tensor)); }
  Results(Tensor first, Tensor second) : torch::jit::Stack{std::move(first), std::move(second)} {}
  Results(const std::vector<Tensor>& list) { emplace_back(list); }
  // NOLINTEND(google-explicit-constructor)

  static Results of(IValue value) {
    Results results;
    results.push_back(std::move(value));
    return results;
  }

  const Tensor& tensor(size_t i = 0) const { return (*this)[i].toTensor(); }
  // Replaces each defined tensor, those in lists too.
  Results map(c10::function_ref<Tensor(const Tensor&)> f) &&;
};

// Each defined tensor in a boxed value, those in a list too.
void visit_items(const IValue& list, c10::function_ref<void(const Tensor&)> f);
template <class F>
void visit_tensors(const IValue& value, const F& f) {
  if (value.isTensor()) {
    if (value.toTensor().defined()) {
      f(value.toTensor());
    }
  } else if (value.isList()) {
    visit_items(value, f);
  }
}
void replace_tensors(IValue& value, c10::function_ref<Tensor(const Tensor&)> f);

// One call of an op. A rule changes its arguments and runs it again, or computes something else.
class Call {
 public:
  Call(const c10::OperatorHandle& op, torch::jit::Stack arguments)
      : op_(op), arguments_(std::move(arguments)) {}

  // Serves a call of the dispatcher: it replaces the arguments on the stack by f's results.
  static void serve(const c10::OperatorHandle& op, torch::jit::Stack* stack,
                    c10::function_ref<Results(Call&)> f);

  const c10::OperatorHandle& op() const { return op_; }
  const c10::FunctionSchema& schema() const { return op_.schema(); }
  // For messages: without namespace or overload.
  std::string_view name() const;
  torch::jit::Stack& arguments() { return arguments_; }
  const torch::jit::Stack& arguments() const { return arguments_; }
  // Whether the op writes to this argument, or returns a view of its first.
  bool writes(size_t index) const;
  bool returns_view() const;

  IValue& operator[](int index) { return arguments_[index]; }
  IValue& operator[](std::string_view argument);
  IValue* find(std::string_view argument);
  // The argument, if this overload has it and it is not None.
  template <class T>
  std::optional<T> get(std::string_view argument) {
    const IValue* value = find(argument);
    return value == nullptr ? std::nullopt : value->toOptional<T>();
  }
  // By value, since a rule often replaces the argument.
  Tensor tensor(int index = 0) const { return arguments_[index].toTensor(); }
  Tensor tensor(std::string_view argument);
  // An argument that names a dim of a tensor of this rank, made non-negative.
  int64_t dim(int64_t rank, std::string_view argument = "dim");
  // The same for an int, a list or None.
  Dims dims(int64_t rank, std::string_view argument = "dim");

  // Every defined tensor among the arguments, those in lists too.
  template <class F>
  void for_each_tensor(const F& f) const {
    for (const IValue& value : arguments_) {
      visit_tensors(value, f);
    }
  }
  void map_tensors(c10::function_ref<Tensor(const Tensor&)> f);

  // Whether a ragged size is among the arguments, or in a list of them.
  bool has_ragged_size() const;
  void map_ragged_sizes(c10::function_ref<SymInt(const SymInt&)> f);

  Results run() const { return Call(*this).finish(); }
  // Like run(), but it consumes the arguments in place of copying them.
  Results finish();
  // Runs it with another first argument.
  Results on(const Tensor& first) const;

 private:
  c10::OperatorHandle op_;
  torch::jit::Stack arguments_;
};

// Runs ATen's own decomposition. Only for ops whose decomposition has been read and is safe: some
// assume that every nested tensor has the strided layout.
Results decompose(Call& call);

[[noreturn]] void refuse_dim(const Call& call, std::string_view which);

} // namespace jagged
