// A plan is a captured graph of dense ops, and of arithmetic on their sizes.
//
// Its values live in numbered slots, of which each call has its own. So it never changes once it
// is built, and several threads may run it at once.
#pragma once

#include "core/torch.h"

namespace jagged::plan {

// One argument of a step: a slot, a constant, or a list of those.
struct Operand {
  enum class Form : uint8_t { Plain, AsTensor, Ints, Floats, Bools, Tensors, OptionalTensors };

  Form form = Form::Plain;
  std::optional<int64_t> slot;
  IValue constant;
  std::vector<Operand> items;

  IValue value(std::span<const IValue> slots) const;
  // Evaluates it now, if it reads no slot.
  void settle();
};

// Steps on integers. Comparisons give 0 or 1. Size, Stride and Offset read a tensor.
enum class Arithmetic : uint8_t {
  Add,
  Multiply,
  FloorDivide,
  Remainder,
  Least,
  Most,
  Equal,
  Less,
  Size,
  Stride,
  Offset,
  Require,
};

class Plan {
 public:
  // The inputs take the first slots.
  explicit Plan(int64_t inputs) : inputs_(inputs), last_uses_(inputs, 0) {}

  // Each appends a step, and returns the slot of its first result. A list of tensors gives one
  // result for each.
  int64_t call(const c10::OperatorHandle& op, std::vector<Operand> arguments, int64_t results);
  int64_t compute(Arithmetic arithmetic, Operand a, Operand b);
  void finish(std::vector<int64_t> outputs);

  // Nothing if the inputs' sizes break a requirement before the first op. After it, that throws.
  std::optional<std::vector<IValue>> run(at::TensorList inputs) const;

 private:
  struct Step {
    std::optional<c10::OperatorHandle> op;
    Arithmetic arithmetic;
    std::vector<Operand> arguments;
    int64_t first_result, results;
    bool is_ours = false, is_atens = false, is_view = false;
    std::vector<int64_t> freed; // the slots that no later step reads
  };

  int64_t append(Step step);
  void note_use(const Operand& operand);
  class Run;

  int64_t inputs_;
  std::vector<Step> steps_;
  std::vector<size_t> last_uses_; // for each slot
  std::vector<int64_t> outputs_;
};

} // namespace jagged::plan
