#include "core/scope.h"

#include <torch/csrc/autograd/graph_task.h>

namespace jagged {
namespace {

struct ThreadState {
  Scope* scope = nullptr;
  bool is_in_rule = false;
};
thread_local ThreadState state;

bool is_one(const SymInt& size) {
  return !size.is_heap_allocated() && size.as_int_unchecked() == 1;
}

} // namespace

Scope::Scope(int64_t batch, bool hides, const Scope* parent)
    : batch_(batch),
      hides_(hides),
      is_resumed_(parent != nullptr),
      graph_task_(parent != nullptr ? parent->graph_task_
                                    : torch::autograd::get_current_graph_task_id()) {}

Scope* Scope::watching() {
  return state.is_in_rule ? nullptr : state.scope;
}

Scope* Scope::current() {
  Scope* scope = state.scope;
  return scope != nullptr && scope->hides_ ? scope : nullptr;
}

void Scope::split(std::string cause, std::vector<int64_t> answers) {
  Watcher* running = watcher;
  TORCH_CHECK(running != nullptr && !is_resumed_,
              "batched: the backward pass cannot split the batch or run each sequence alone, but ",
              cause);
  if (!interruption_) {
    interruption_ = {std::move(cause), std::move(answers)};
  }
  running->interrupt(*interruption_);
  std::abort();
}

bool Scope::shows_batch() const {
  const int task = torch::autograd::get_current_graph_task_id();
  return state.scope == nullptr && !state.is_in_rule && watcher == nullptr &&
         (task == -1 || task == graph_task_);
}

std::optional<int64_t> Scope::place_of_batch(const Tensor& x) const {
  const SymIntArrayRef sizes = x.sym_sizes();
  if (const auto found = places_.find(x.unsafeGetTensorImpl()); found != places_.end()) {
    if (const int64_t dim = found->second.second; dim < std::ssize(sizes) && is_one(sizes[dim])) {
      return dim;
    }
  }
  const auto* first = std::ranges::find_if(sizes, is_one);
  return first == sizes.end() ? std::nullopt : std::optional(first - sizes.begin());
}

void Scope::set_place_of_batch(const Tensor& x, int64_t dim) {
  if (place_of_batch(x) != dim) {
    prune(places_, most_places_, [](const auto& place) { return place.first.expired(); });
    places_.insert_or_assign(x.unsafeGetTensorImpl(),
                             std::pair{WeakTensor(x.getIntrusivePtr()), dim});
  }
}

Enter::Enter(Scope* scope, bool is_in_rule)
    : outer_(std::exchange(state.scope, scope)),
      was_in_rule_(std::exchange(state.is_in_rule, is_in_rule)),
      had_key_(c10::impl::tls_is_dispatch_key_included(kRuleKey)) {
  if (const bool wants_key = scope != nullptr && !is_in_rule; wants_key != had_key_) {
    c10::impl::tls_set_dispatch_key_included(kRuleKey, wants_key);
  }
}

Enter::~Enter() {
  state = {outer_, was_in_rule_};
  c10::impl::tls_set_dispatch_key_included(kRuleKey, had_key_);
}

bool is_in_rule() {
  return state.is_in_rule;
}

} // namespace jagged
