#include "core/scope.h"

#include "core/layout/ragged_size.h"
#include "core/tensor/tensor_impl.h"

#include <torch/csrc/autograd/graph_task.h>

namespace jagged {
namespace {

struct ThreadState {
  Scope* scope = nullptr;
  bool is_in_rule = false;
};
thread_local ThreadState state;

// It reads the values' sizes, since those of a jagged tensor take time to make.
bool has_size_one(const Tensor& x, int64_t dim) {
  if (!has_hidden_batch(x)) {
    return dim >= 0 && dim < x.dim() && is_number(x.sym_size(dim), 1);
  }
  const int64_t stored = position_of(x).stored_dim(dim);
  const Tensor& values = impl_of(x).values();
  return dim >= 0 && stored <= values.dim() && !structure_of(x).is_ragged(stored) &&
         is_number(values.sym_size(stored - 1), 1);
}

std::optional<int64_t> first_dim_of_one(const Tensor& x) {
  for (int64_t d = 0, rank = x.dim(); d < rank; ++d) {
    if (has_size_one(x, d)) {
      return d;
    }
  }
  return std::nullopt;
}

} // namespace

Scope::Scope(SymInt batch, bool hides, const Scope* parent)
    : batch_(std::move(batch)),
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
  return state.scope == nullptr && !state.is_in_rule && watcher == nullptr && !has_examples &&
         (task == -1 || task == graph_task_);
}

std::optional<int64_t> Scope::followed_place(const Tensor& x) const {
  const auto found = places_.empty() ? places_.end() : places_.find(x.unsafeGetTensorImpl());
  if (found == places_.end()) {
    return first_dim_of_one(x);
  }
  const std::optional<int64_t> dim = found->second.second;
  return dim && has_size_one(x, *dim) ? dim : std::nullopt;
}

std::optional<int64_t> Scope::place_of_batch(const Tensor& x) const {
  const std::optional<int64_t> dim = followed_place(x);
  return dim ? dim : first_dim_of_one(x);
}

void Scope::set_place_of_batch(const Tensor& x, std::optional<int64_t> dim) {
  if (followed_place(x) != dim && (!dim || has_size_one(x, *dim))) {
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
