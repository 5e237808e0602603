// The way from torch's dispatcher to a rule.
#include "ops/aten/engine/dispatch.h"

#include "ops/aten/engine/align.h"
#include "ops/aten/engine/fallback.h"
#include "ops/aten/engine/forms.h"
#include "ops/aten/engine/lists.h"
#include "ops/aten/engine/marked.h"
#include "ops/aten/engine/on_stored_values.h"
#include "ops/aten/engine/registry.h"
#include "ops/aten/engine/run_aligned.h"
#include "ops/aten/engine/undecided.h"

#include <torch/csrc/autograd/graph_task.h>

namespace jagged {
namespace {

using c10::DispatchKey;
using c10::DispatchKeySet;
using c10::OperatorHandle;
using torch::jit::Stack;

void refuse(const OperatorHandle& op, Stack*) {
  TORCH_CHECK_NOT_IMPLEMENTED(
      false, op.operator_name(),
      " has no rule for jagged tensors. Only an op that makes new tensors can run on each sequence "
      "without one. torch_jagged.batched runs any dense code");
}

// Refuses what no rule can serve. Returns whether the call is of the common kind, which a rule can
// take as it is: every batch dim is first, of that there is no doubt, and broadcasting keeps it so.
bool is_plain(const Call& call) {
  bool plain = true;
  int64_t lowest_jagged_rank = std::numeric_limits<int64_t>::max();
  int64_t highest_rank = 0;
  call.for_each_tensor([&](const Tensor& tensor) {
    const int64_t rank = tensor.dim();
    highest_rank = std::max(highest_rank, rank);
    if (is_jagged(tensor)) {
      plain =
          plain && position_of(tensor).is_first() && !is_in_doubt(tensor) && !has_levels(tensor);
      lowest_jagged_rank = std::min(lowest_jagged_rank, rank);
      return;
    }
    TORCH_CHECK(!tensor.is_nested(), call.name(),
                ": a native jagged tensor cannot meet another kind of nested tensor. For "
                "torch.nested's own jagged tensors, call torch_jagged.enable(). For a strided one, "
                "call torch.nested.as_nested_tensor(x, layout=torch.jagged)");
  });
  return plain && lowest_jagged_rank == highest_rank;
}

Usage usage_of(const Call& call, const Facts& facts) {
  Usage usage{.is_query = facts.handling == Handling::Query,
              .returns_view = call.returns_view(),
              .is_random = call.op().hasTag(at::Tag::nondeterministic_seeded),
              .name = call.name()};
  for (size_t i = 0; const c10::Argument& argument : call.schema().arguments()) {
    usage.written[i] = call.writes(i);
    usage.templates[i++] = is_listed(argument.name(), facts.templates);
  }
  return usage;
}

// Gives an operand with a batch of one sequence as many as another operand has. A dense one has a
// batch only if the op `aligns` its operands at their last dims.
void repeat_single_sequences(Call& call, bool aligns) {
  bool has_single = false;
  call.for_each_tensor([&](const Tensor& x) {
    has_single =
        has_single ||
        (is_jagged(x) && TORCH_STATICALLY_KNOWN_TRUE(structure_of(x).batch_size().sym_eq(1)));
  });
  if (!has_single) {
    return;
  }
  int64_t rank = 0;
  call.for_each_tensor([&](const Tensor& x) {
    rank = is_jagged(x) && position_of(x).is_first() && !is_in_doubt(x) ? x.dim() : rank;
  });
  SymInt batch = 1;
  call.for_each_tensor([&](const Tensor& x) {
    const bool shows_batch =
        is_jagged(x) ? !has_hidden_batch(x) : aligns && x.dim() == rank && rank > 2;
    if (shows_batch && known_equal(batch, 1)) {
      batch = is_jagged(x) ? structure_of(x).batch_size() : x.sym_size(0);
    }
  });
  for (size_t i = 0; !known_equal(batch, 1) && i < call.arguments().size(); ++i) {
    replace_tensors(call.arguments()[i], [&](const Tensor& x) {
      const bool stays = !is_jagged(x) || call.writes(i) || is_in_doubt(x) ||
                         position_of(x).is_uniform() || structure_of(x).batch_size() != 1;
      return stays ? x : repeated_sequence(x, batch);
    });
  }
}

Results run_in_place_or_aligned(Call& call, const Entry& entry) {
  if (!entry.plain && has_lists(call)) {
    return run_on_lists(call, entry.rule->facts, entry.rule->function);
  }
  if (Scope::current() != nullptr && !entry.plain) {
    if (std::optional<Results> results = run_on_stored_values(call, entry.rule->facts)) {
      return *std::move(results);
    }
  }
  return entry.plain ? run_form(call, *entry.plain)
                     : run_aligned(call, entry.rule->facts, entry.rule->function);
}

Results run(Call& call, const Entry& entry) {
  const Rule& rule = *entry.rule;
  if (rule.facts.broadcasts || (rule.facts.handling == Handling::Aligned && *rule.facts.dims == 0 &&
                                *rule.facts.weights == 0 && !entry.plain)) {
    repeat_single_sequences(call, rule.facts.handling != Handling::Composite);
  }
  // An op with a template may make a tensor from sizes, and so guess at its batch dim.
  if (is_plain(call) && *rule.facts.templates == 0) {
    return entry.plain ? run_form(call, *entry.plain) : rule.function(call);
  }
  const Usage usage = usage_of(call, rule.facts);
  return with_either_reading(std::move(call.arguments()), usage,
                             [op = call.op(), &entry](Stack arguments) {
                               Call again(op, std::move(arguments));
                               return run_in_place_or_aligned(again, entry);
                             });
}

Results run_fallback(Call& call, const std::optional<std::string>& refusal) {
  is_plain(call);
  if (has_lists(call)) {
    try {
      make_boxes(call);
    } catch (const c10::Error&) {
      TORCH_CHECK_NOT_IMPLEMENTED(!refusal, *refusal);
      throw;
    }
  }
  const Usage usage = usage_of(call, {});
  return with_either_reading(call.arguments(), usage, [op = call.op(), refusal](Stack arguments) {
    Call again(op, std::move(arguments));
    return fall_back(again, refusal);
  });
}

// Without the lengths, a rule may refuse what it would take with them. Dynamo leaves an op that is
// "not implemented" to eager code, which then gives the result or the true error.
Results run_watched(Call& call, const Entry& entry) {
  bool is_traced = false;
  call.for_each_tensor([&](const Tensor& tensor) {
    is_traced = is_traced || (is_jagged(tensor) && structure_of(tensor).raggedness->opaque());
  });
  try {
    return run(call, entry);
  } catch (const c10::Error& error) {
    TORCH_CHECK_NOT_IMPLEMENTED(!is_traced, error.what_without_backtrace());
    throw;
  }
}

// Samples that agree in every size do not show which dim is ragged, so an image and its mask may
// have got different ones. This is the call with such operands made dense, if it then works.
std::optional<Results> run_as_dense(Call call, const Entry& entry) {
  std::optional<SymInt> batch;
  bool fits = may_fall_back(call.schema()), changed = false, stays_jagged = false;
  int64_t count = 0;
  call.map_tensors([&](const Tensor& x) {
    ++count;
    if (!is_jagged(x)) {
      return x;
    }
    const Structure& structure = structure_of(x);
    const Raggedness& own = *structure.raggedness;
    fits = fits && !own.opaque() && !is_in_doubt(x) && own.batch() == batch.value_or(own.batch());
    batch = own.batch();
    if (!fits || !structure.has_one_ragged_dim() || structure.dim != 1 ||
        !structure.batch.is_first() || own.batch() == 0 ||
        !own.known_uniform(own.facts().longest)) {
      stays_jagged = true;
      return x;
    }
    changed = true;
    return unwrap(x).values.unflatten_symint(0, {own.batch(), own.longest()});
  });
  if (!fits || !changed || count < 2) {
    return std::nullopt;
  }
  try {
    return stays_jagged ? run(call, entry) : call.finish();
  } catch (const c10::Error&) {
    return std::nullopt;
  }
}

Results run_or_fall_back(Call& call, const Entry* entry) {
  const auto by_rule = [&](Call& own) {
    return is_watched() ? run_watched(own, *entry) : run(own, *entry);
  };
  const bool is_nested = is_in_rule(); // only the op that the user called falls back
  const InRule in_rule;
  if (entry == nullptr) {
    if (is_nested || !may_fall_back(call.schema())) {
      refuse(call.op(), nullptr);
    }
    return run_fallback(call, std::nullopt);
  }
  if (is_nested) {
    return by_rule(call);
  }
  try {
    Call copy = call;
    return by_rule(copy);
  } catch (const c10::NotImplementedError& error) {
    if (!may_fall_back(call.schema())) {
      throw;
    }
    return run_fallback(call, error.what_without_backtrace());
  } catch (const c10::Error&) {
    if (std::optional<Results> results = run_as_dense(call, *entry)) {
      return *std::move(results);
    }
    throw;
  }
}

// Nothing is in doubt here. The scope itself sees to an op that fails.
Results run_in_scope(Call& call, const Entry* entry) {
  bool shows_batch = false;
  call.for_each_tensor([&](const Tensor& x) {
    shows_batch = shows_batch || (is_jagged(x) && !has_hidden_batch(x));
  });
  if (const Entry* own = shows_batch ? nullptr : scope_entry_of(call.op())) {
    return own->plain ? run_form(call, *own->plain) : own->rule->function(call);
  }
  if (entry == nullptr) {
    refuse(call.op(), nullptr);
  }
  if (is_plain(call) && !entry->plain) {
    return entry->rule->function(call);
  }
  return run_in_place_or_aligned(call, *entry);
}

// A tensor that has outlived its scope reads as a result. A backward pass, and another thread while
// the scope runs, get the scope's rules.
std::optional<Results> run_for_a_scope(Call& call) {
  ScopePtr scope;
  call.for_each_tensor([&](const Tensor& x) {
    if (!scope && is_jagged(x)) {
      scope = impl_of(x).scope();
    }
  });
  if (!scope) {
    return std::nullopt;
  }
  TORCH_CHECK_NOT_IMPLEMENTED(
      !scope->has_examples || torch::autograd::get_current_graph_task_id() != -1 ||
          call.name().starts_with("sym_"),
      call.name(), ": a graph cannot use a tensor that a model has kept from its scope");
  if (!scope->shows_batch()) {
    const Enter in_rule(scope.get(), true);
    return call.finish();
  }
  const IValue first = call[0];
  call.map_tensors(current);
  Results results = call.finish();
  if (call.writes(0) && !results.empty()) {
    results[0] = first;
  }
  return results;
}

void run_op(const OperatorHandle& op, const Entry* entry, Stack* stack) {
  Call::serve(op, stack, [&](Call& call) {
    if (Scope::current() != nullptr) {
      return run_in_scope(call, entry);
    }
    if (is_in_rule()) {
      return run_or_fall_back(call, entry);
    }
    if (std::optional<Results> results = run_for_a_scope(call)) {
      return *std::move(results);
    }
    Results results = run_or_fall_back(call, entry);
    const bool is_view = call.returns_view();
    if (entry != nullptr && is_view && is_jagged(call[0])) {
      results = with_marks(std::move(results), call, entry->rule->facts);
    }
    if (is_view || call[0].isTensorList()) {
      link_to_originals(results, call);
    }
    if (entry != nullptr && entry->rule->facts.drops_dims) {
      results = with_marks_of_rows(std::move(results), call);
    }
    return results;
  });
}

void run_traced(const OperatorHandle& op, Stack* stack) {
  run_op(op, entry_of(op), stack);
}

// torch.jit.trace records an op and passes it on to autograd's key, where the rule must then be.
// That takes a kernel for each op, so only a program that traces pays for them.
void serve_tracer() {
  [[maybe_unused]] static const torch::Library* const library = [] {
    auto* made = new torch::Library(torch::Library::IMPL, "aten", DispatchKey::AutogradPrivateUse3,
                                    __FILE__, __LINE__);
    for (const auto& [op, entry] : rule_entries()) {
      if (op.operator_name().getNamespace() == "aten") {
        made->impl(c10::toString(op.operator_name()).c_str(),
                   torch::CppFunction::makeFromBoxedFunction<run_traced>());
      }
    }
    return made;
  }();
}

// Another library's op that is made of ATen's, or one of ours, takes jagged tensors as they are.
bool serves_itself(const OperatorHandle& op) {
  const auto library = op.operator_name().getNamespace();
  return library != "aten" && (library == "jagged" ||
                               op.hasKernelForDispatchKey(DispatchKey::CompositeImplicitAutograd));
}

// A transform must not meet a jagged tensor, which it would wrap and treat as a dense one.
void pass_on(const OperatorHandle& op, DispatchKeySet keys, Stack* stack) {
  if (!keys.has(kJaggedKey) || !is_in_transform()) {
    return op.redispatchBoxed(keys & DispatchKeySet(DispatchKeySet::FULL_AFTER, kRuleKey), stack);
  }
  if (keys.has_any(c10::autocast_dispatch_keyset)) {
    return op.redispatchBoxed(
        keys & DispatchKeySet(DispatchKeySet::FULL_AFTER, DispatchKey::FuncTorchBatched), stack);
  }
  TORCH_CHECK_NOT_IMPLEMENTED(op.hasKernelForDispatchKey(DispatchKey::CompositeImplicitAutograd),
                              op.operator_name(), " does not take jagged tensors under torch.func");
  op.callBoxedForDispatchKey(DispatchKey::CompositeImplicitAutograd, *stack);
}

void serve_unmarked(const OperatorHandle& op, DispatchKeySet keys, Stack* stack) {
  if (const Scope* scope = Scope::watching()) {
    return scope->watcher.load()->serve(op, stack);
  }
  const Entry* entry = entry_of(op);
  const bool traced = keys.has(DispatchKey::Tracer) &&
                      keys.has(DispatchKey::AutogradFunctionality) && rule_entries().contains(op) &&
                      !serves_itself(op);
  if (traced) {
    serve_tracer();
  }
  // Autocast calls the op again once it has cast. Autograd's threads inherit a scope's key.
  if (traced || !keys.has(kJaggedKey) || keys.has_any(c10::autocast_dispatch_keyset) ||
      (entry == nullptr && serves_itself(op))) {
    return pass_on(op, keys, stack);
  }
  run_op(op, entry, stack);
}

void serve(const OperatorHandle& op, DispatchKeySet keys, Stack* stack) {
  if (!has_marked_argument(op, *stack)) {
    return serve_unmarked(op, keys, stack);
  }
  Call::serve(op, stack, [&](Call& call) {
    return run_marked(call, [&](Call& plain) {
      Results results;
      results.swap(plain.arguments());
      serve_unmarked(op, keys, &results);
      return results;
    });
  });
}

} // namespace

Results run_usual_rule(Call& call) {
  return run_in_place_or_aligned(call, *entry_of(call.op()));
}

TORCH_LIBRARY_IMPL(_, TESTING_ONLY_GenericWrapper, m) {
  m.fallback(torch::CppFunction::makeFromBoxedFunction<serve>());
}

TORCH_LIBRARY_IMPL(_, NestedTensorPrivateUse3, m) {
  m.fallback(torch::CppFunction::makeFromBoxedFunction<refuse>());
}

} // namespace jagged
