// A scope runs code that sees a batch of one, while its tensors hide the real batch.
//
// This file holds what the layout and the tensor must know of it: which scope a thread is in, and
// how to stop the code when the sequences need different answers. ops/aten/scope has the rest.
#pragma once

#include "core/torch.h"

namespace jagged {

// The key at which rules run. A jagged tensor carries it, and a thread that is in a scope adds it
// to every op. docs/architecture.md says why it is this key.
constexpr c10::DispatchKey kRuleKey = c10::DispatchKey::TESTING_ONLY_GenericWrapper;

// Why the code in a scope was stopped.
struct Interruption {
  std::string cause;
  // For a split, a number for each sequence: those with equal numbers agree. Empty for a refusal.
  std::vector<int64_t> answers;
};

// Gets every op that the code in a scope calls.
struct Watcher {
  virtual ~Watcher() = default;
  virtual void serve(const c10::OperatorHandle& op, torch::jit::Stack* stack) = 0;
  // Comes before an op that reads or writes this tensor by way of a copy that stands for a view.
  virtual void reach(const Tensor& original, bool writes) = 0;
  // Throws. A front end throws something that the code's own handlers let by.
  [[noreturn]] virtual void interrupt(const Interruption& why) = 0;
};

class Scope : public std::enable_shared_from_this<Scope> {
 public:
  // `hides` is false for one sequence that runs as a dense tensor. `parent` is the scope that a
  // backward pass enters again by way of this one.
  Scope(SymInt batch, bool hides, const Scope* parent = nullptr);

  // The scope whose own code this thread is running. It is null inside a rule.
  static Scope* watching();
  // The scope that hides the batch from this thread, inside a rule too.
  static Scope* current();

  // It is a symbol only while a graph is traced.
  const SymInt& sym_batch() const { return batch_; }
  int64_t batch() const { return batch_.guard_int(__FILE__, __LINE__); }
  bool hides() const { return hides_; }
  bool is_resumed() const { return is_resumed_; }
  // Its tensors are a tracer's examples, which must keep their shapes after the code has returned.
  bool has_examples = false;
  // Set while the scope's code runs.
  std::atomic<Watcher*> watcher = nullptr;

  // Both stop the code. The first interruption is kept, in case a handler swallows it.
  [[noreturn]] void split(std::string cause, std::vector<int64_t> answers);
  [[noreturn]] void refuse(std::string cause) { split(std::move(cause), {}); }
  const std::optional<Interruption>& interruption() const { return interruption_; }

  // Whether a tensor of this scope now shows its batch, as a result does. It does so once the code
  // has returned, except to rules, to other scopes and to the backward pass.
  bool shows_batch() const;

  // The dim of a tensor where the batch of one went, unless it was lost on the way. Until another
  // is set, it is the first dim of size 1.
  std::optional<int64_t> followed_place(const Tensor& x) const;
  // Where a result shows its batch: in that dim or, if it was lost, in the first of size 1.
  std::optional<int64_t> place_of_batch(const Tensor& x) const;
  void set_place_of_batch(const Tensor& x, std::optional<int64_t> dim);

 private:
  using WeakTensor = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;

  SymInt batch_;
  bool hides_, is_resumed_;
  int graph_task_; // the backward pass in which the code was called, or -1
  std::optional<Interruption> interruption_;
  std::unordered_map<const c10::TensorImpl*, std::pair<WeakTensor, std::optional<int64_t>>> places_;
  size_t most_places_ = 0;
};
using ScopePtr = std::shared_ptr<Scope>;

// While it exists, the thread is in this scope, or in none. `is_in_rule` says that the ops which
// follow are a rule's own: no scope watches them, and none of them falls back.
class Enter {
 public:
  explicit Enter(Scope* scope, bool is_in_rule = false);
  Enter(const Enter&) = delete;
  Enter& operator=(const Enter&) = delete;
  ~Enter();

 private:
  Scope* outer_;
  bool was_in_rule_, had_key_;
};

// Enters a rule, in the scope that the thread is in.
struct InRule : Enter {
  InRule() : Enter(Scope::current(), true) {}
};
bool is_in_rule();

// For the library's own work outside a rule, which a scope should not take for its code's.
struct Unwatched : Enter {
  Unwatched() : Enter(Scope::current(), Scope::current() != nullptr || is_in_rule()) {}
};

// Erases the entries of a map whose objects are gone, each time that the map has doubled.
template <class Map, class IsGone>
void prune(Map& map, size_t& most, const IsGone& is_gone) {
  constexpr size_t kFew = 1024;
  if (map.size() > std::max(most, kFew)) {
    std::erase_if(map, [&](const auto& entry) { return is_gone(entry.second); });
    most = 2 * map.size();
  }
}

} // namespace jagged
