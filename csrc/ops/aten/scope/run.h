// One run of a function in a scope. It gets every op that the function calls, dense ones too.
//
// A tensor with a hidden batch is one for each sequence, and a dense one is shared by all. The run
// keeps that true: it draws random numbers for each sequence, gives each sequence its own copy of a
// dense tensor before a write that needs one, and stops the code where neither will do.
#pragma once

#include "ops/aten/scope/aliases.h"
#include "ops/aten/scope/draws.h"
#include "ops/aten/scope/journal.h"
#include "ops/aten/scope/mapped.h"
#include "ops/aten/scope/memory.h"
#include "ops/aten/scope/place_of_batch.h"

namespace jagged {

class Run : public Watcher {
 public:
  // For a whole batch.
  explicit Run(int64_t batch);
  // For some sequences of the batch, after `parent` was stopped. Unless it `hides`, there is one
  // sequence, which the code gets as dense tensors.
  Run(Run& parent, std::vector<int64_t> rows, bool hides);
  // For the backward pass of what `forward` computed.
  struct Resumed {};
  Run(const Run& forward, Resumed);
  // For code that becomes one graph. That cannot start again, so whatever would stop the code is an
  // error, and the run keeps no record of memory or of random numbers.
  struct Traced {};
  Run(SymInt batch, Traced);
  Run(const Run&) = delete;
  Run& operator=(const Run&) = delete;
  ~Run() override;

  // The run that watches this thread, if any.
  static Run* watching();
  Scope& scope() const { return *scope_; }

  // Makes it the run of a vmap, in which no op and no random number is shared among sequences.
  void map(bool may_draw) { mapping_ = {true, may_draw}; }

  // The code runs between these two, on the same thread.
  void enter();
  void exit();

  // The argument as the code gets it. It is jagged, or dense with a row for each sequence. A run
  // that hides nothing takes the sequence's own tensor, whose batch of one is in dim `place`.
  // For a part of the batch, the argument is a copy of some sequences of `whole`.
  Tensor take(const Tensor& argument, std::optional<int64_t> place,
              const std::optional<Tensor>& whole = std::nullopt);
  // A tensor that was computed outside the scope's sight, as the code gets it. It may show a batch.
  Tensor adopt(const Tensor& result, bool holds_data);
  // Declares a dense argument that all sequences share.
  void share(const Tensor& argument);
  // Declares that the code takes this copy for a view of the dense tensor.
  void stand_for_view(const Tensor& copy, const Tensor& dense);

  // What the code's tensor stands for now; see Memory::copy_for_each.
  Tensor resolve(const Tensor& x);
  bool holds_data(const Tensor& x);
  bool was_made(const Tensor& x);
  // Whether the code made the tensor or got it as its own, so that it is not another thread's.
  bool owns(const Tensor& x);
  // Whether it lies on a part's copy of an argument, or stands for a view of that.
  bool is_argument(const Tensor& x);
  // After the code of a part has returned. It records the writes to arguments that no op showed.
  void end_part();
  // After the last part: Aliases::finish().
  std::vector<Tensor> written_arguments() const;
  bool has_communicated() const { return has_communicated_; }
  Journal& journal() { return journal_; }
  // Frees all that the backward pass does not need. Returns Memory::give_up_copies().
  std::vector<std::pair<Tensor, Tensor>> finish();

  // Runs something that is no op, as an op with these tensors that writes to the first.
  void write(torch::jit::Stack tensors, c10::function_ref<void(torch::jit::Stack)> body);

  void serve(const c10::OperatorHandle& op, torch::jit::Stack* stack) override;
  void reach(const Tensor& original, bool writes) override;
  [[noreturn]] void interrupt(const Interruption& why) override;

 protected:
  // A front end makes these enter the scope again in the backward pass: the last step in this
  // tensor's history, and the hooks for saved tensors that the code has set.
  virtual void meet_history(const Tensor&) {}
  virtual void meet_saving_hooks() {}
  virtual std::optional<Tensors> vmap(const Mapped&, const Tensors&) { return std::nullopt; }

 private:
  // What the tensors of a call are, taken together.
  struct Operands {
    c10::SmallVector<StorageKey, 6> storages;
    Lead lead;
    bool is_hidden = false, holds_data = false;
  };

  Results run(Call& call);
  Results run_traced(Call& call);
  Operands read(torch::jit::Stack& arguments, OpFacts::Arguments templates);
  void check(const Tensor& x, Memory::Block* block);
  void meet_collective(const Call& call);
  void meet_statistics(Call& call, const Operands& operands);
  Tensor before_write(const Tensor& target, const Operands& operands, bool is_per_sequence);
  Results run_hidden(const Call& call, const OpFacts& facts, bool has_hidden_operand);
  // If the result is a copy for a view, `original` is the place of its source among the operands.
  void note(const Tensor& result, const Operands& operands, size_t original);

  ScopePtr scope_;
  bool is_whole_ = true, has_communicated_ = false, is_traced_ = false;
  struct {
    bool is_on = false, may_draw = true;
  } mapping_;
  Memory memory_;
  Journal journal_;
  std::shared_ptr<Aliases> aliases_; // of all the parts of a call; null until it has some
  // Only the loop's code can get at the memory of its copies. Each has its number in aliases_.
  std::vector<std::pair<size_t, FirstBytes>> first_bytes_;
  Run* outer_ = nullptr; // whose code has entered this run
  Draws draws_;
  std::optional<Enter> entered_;
  size_t outer_hooks_ = 0;
  int graph_task_ = -1;
};

} // namespace jagged
