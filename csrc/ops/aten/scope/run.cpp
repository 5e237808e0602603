#include "ops/aten/scope/run.h"

#include "ops/aten/engine/each_alone.h"
#include "ops/aten/engine/registry.h"
#include "ops/aten/engine/write.h"
#include "ops/aten/scope/hidden.h"

#include <ATen/SavedTensorHooks.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <torch/csrc/autograd/graph_task.h>

namespace jagged {
namespace {

using torch::jit::Stack;

size_t saving_hook_count() {
  return at::SavedTensorDefaultHooks::get_tls_state().stack.size();
}

bool is_being_traced() {
  return is_watched() &&
         c10::impl::TorchDispatchModeTLS::get_mode(c10::impl::TorchDispatchModeKey::FAKE);
}

std::string first_line(const c10::Error& error) {
  const std::string message = error.what_without_backtrace();
  return message.substr(0, message.find('\n'));
}

} // namespace

Run::Run(int64_t batch) : scope_(std::make_shared<Scope>(batch, true)), draws_(batch) {}

Run::Run(Run& parent, std::vector<int64_t> rows, bool hides)
    : scope_(std::make_shared<Scope>(std::ssize(rows), hides)),
      is_whole_(parent.is_whole_ && scope_->batch() == parent.scope_->batch()),
      mapping_(parent.mapping_),
      draws_(parent.draws_.part(std::move(rows))) {
  if (!parent.aliases_) {
    parent.aliases_ = std::make_shared<Aliases>();
  }
  aliases_ = parent.aliases_;
}

Run::Run(const Run& forward, Resumed)
    : scope_(std::make_shared<Scope>(forward.scope_->batch(), true, forward.scope_.get())),
      is_whole_(forward.is_whole_),
      mapping_(forward.mapping_),
      draws_(forward.draws_.resumed()) {}

Run::Run(SymInt batch, Traced)
    : scope_(std::make_shared<Scope>(std::move(batch), true)), is_traced_(true) {
  scope_->has_examples = is_being_traced();
}

Run::~Run() {
  scope_->watcher = nullptr;
}

Run* Run::watching() {
  const Scope* scope = Scope::watching();
  return scope != nullptr ? static_cast<Run*>(scope->watcher.load()) : nullptr;
}

void Run::enter() {
  TORCH_CHECK(!entered_, "batched: a run cannot be entered twice");
  outer_hooks_ = saving_hook_count();
  graph_task_ = torch::autograd::get_current_graph_task_id();
  outer_ = watching();
  scope_->watcher = this;
  entered_.emplace(scope_.get());
}

void Run::exit() {
  entered_.reset();
  outer_ = nullptr;
  scope_->watcher = nullptr;
}

Tensor Run::take(const Tensor& argument, std::optional<int64_t> place,
                 const std::optional<Tensor>& whole) {
  const Enter own_work(scope_.get(), true);
  const Tensor x = scope_->hides() ? with_batch_of_one(argument) : argument;
  if (!is_traced_ && storage_of(x) != nullptr) {
    Memory::Block& block = memory_.block_of(x);
    block.is_made = whole.has_value();
    block.holds_data = true;
    if (const Tensor original = original_of(argument); original.defined()) {
      block.source = storage_of(original);
      block.copied_at = memory_.tick();
    }
    if (whole) {
      block.argument = aliases_->number_of(*whole);
      if (!scope_->hides()) {
        first_bytes_.emplace_back(*block.argument, x);
      }
    }
  }
  if (place) {
    scope_->set_place_of_batch(x, place);
  }
  return x;
}

Tensor Run::adopt(const Tensor& result, bool holds_data) {
  const bool was_known = memory_.find(storage_of(result)) != nullptr;
  const Enter own_work(scope_.get(), true);
  Tensor x = has_hidden_batch(result) ? result : with_batch_of_one(result);
  if (!was_known && storage_of(x) != nullptr) {
    Memory::Block& block = memory_.block_of(x);
    block.is_made = true;
    block.holds_data = holds_data;
  }
  return x;
}

void Run::stand_for_view(const Tensor& copy, const Tensor& dense) {
  if (is_traced_) {
    return;
  }
  share(dense);
  const StorageKey source = storage_of(resolve(dense));
  if (storage_of(copy) != nullptr) {
    Memory::Block& block = memory_.block_of(copy);
    block.source = source;
    block.copied_at = memory_.tick();
  }
}

void Run::share(const Tensor& argument) {
  if (storage_of(argument) != nullptr) {
    memory_.block_of(argument);
  }
}

Tensor Run::resolve(const Tensor& x) {
  const Enter own_work(scope_.get(), true);
  Stack one{x};
  read(one, {});
  return one[0].toTensor();
}

bool Run::holds_data(const Tensor& x) {
  const Memory::Block* block = memory_.find(storage_of(x));
  return block != nullptr && block->holds_data;
}

bool Run::was_made(const Tensor& x) {
  const Memory::Block* block = memory_.find(storage_of(x));
  return block != nullptr && block->is_made;
}

bool Run::owns(const Tensor& x) {
  return (is_jagged(x) && impl_of(x).scope() == scope_) || was_made(x) || holds_data(x);
}

bool Run::is_argument(const Tensor& x) {
  const Memory::Block* block = memory_.find(storage_of(behind(x)));
  return block != nullptr && block->argument;
}

void Run::reach(const Tensor& original, bool writes) {
  if (outer_ != nullptr) {
    outer_->reach(original, writes);
  }
  if (!aliases_) {
    return;
  }
  const Memory::Block* block = memory_.find(storage_of(original));
  if (block == nullptr || !block->is_made) {
    aliases_->use_directly(original, writes);
  } else if (writes && block->argument) {
    aliases_->write_to_copy(*block->argument);
  }
}

void Run::end_part() {
  const Enter own_work(scope_.get(), true);
  for (const auto& [argument, bytes] : std::exchange(first_bytes_, {})) {
    if (bytes.have_changed()) {
      aliases_->write_to_copy(argument);
    }
  }
}

std::vector<Tensor> Run::written_arguments() const {
  const Enter own_work(scope_.get(), true);
  return aliases_ ? aliases_->finish() : std::vector<Tensor>();
}

std::vector<std::pair<Tensor, Tensor>> Run::finish() {
  const Enter own_work(scope_.get(), true);
  auto pairs = memory_.give_up_copies();
  memory_ = {};
  journal_ = {};
  aliases_ = nullptr;
  first_bytes_.clear();
  draws_.finish();
  return pairs;
}

void Run::interrupt(const Interruption& why) {
  TORCH_CHECK_NOT_IMPLEMENTED(!is_traced_, "the code cannot be one graph, because ", why.cause);
  TORCH_CHECK(false, "batched: the code was stopped, because ", why.cause);
}

void Run::check(const Tensor& x, Memory::Block* block) {
  const bool is_ours = is_jagged(x) && (impl_of(x).scope() == scope_ || scope_->is_resumed());
  const bool is_anothers = is_jagged(x) && !is_ours && impl_of(x).scope();
  TORCH_CHECK(
      !is_anothers && (block != nullptr || scope_->is_resumed() || !is_left_behind(storage_of(x))),
      "batched: the code uses a tensor that holds the values of other sequences, from an "
      "earlier call or from before the batch was split. To carry such state along, pass it "
      "as an argument and return it");
  if (is_jagged(x) && !is_ours && scope_->hides()) {
    scope_->refuse("it uses a jagged tensor that is not among its arguments");
  }
  if (is_ours && has_foreign_history(x)) {
    meet_history(x);
  }
  if (block != nullptr && block->source != nullptr) {
    const Memory::Block* source = memory_.find(block->source);
    if (source != nullptr && source->written_at > block->copied_at) {
      if (!is_jagged(x) || !impl_of(x).origin() || !is_up_to_date(x)) {
        scope_->refuse("it uses a slice of a tensor that it has changed since");
      }
      block->copied_at = memory_.tick();
    }
  }
}

Run::Operands Run::read(Stack& arguments, OpFacts::Arguments templates) {
  Operands operands;
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (memory_.has_copies()) {
      replace_tensors(arguments[i], [&](const Tensor& x) {
        const Tensor own = memory_.own_copy(x);
        return own.defined() ? own : x;
      });
    }
    visit_tensors(arguments[i], [&](const Tensor& x) {
      Memory::Block* block = memory_.find(operands.storages.emplace_back(storage_of(x)));
      check(x, block);
      operands.is_hidden = operands.is_hidden || has_hidden_batch(x);
      const bool holds_data = block != nullptr && block->holds_data;
      if (i >= templates.size() || !templates[i]) {
        reach(x, false);
        operands.holds_data = operands.holds_data || holds_data;
      }
      if (scope_->hides() ? is_jagged(x) : holds_data && !x.is_nested()) {
        operands.lead.consider(*scope_, x);
      }
    });
  }
  return operands;
}

void Run::meet_collective(const Call& call) {
  TORCH_CHECK(is_whole_, "batched: the code calls the collective ", call.name(),
              " after the batch was split or fell back to the loop, so the other ranks would hang. "
              "Put DistributedDataParallel or FSDP around the batched module, not inside it");
  has_communicated_ = true;
  journal_ = {}; // the code can no longer start again
}

void Run::meet_statistics(Call& call, const Operands& operands) {
  const bool is_of_batch =
      call.get<bool>("training")
          .value_or(call.find("use_input_stats") == nullptr && call.schema().is_mutable());
  if (mapping_.is_on && is_of_batch && operands.is_hidden) {
    scope_->refuse("under vmap, each sequence's batch norm has its own statistics");
  }
  TORCH_CHECK(mapping_.is_on || is_whole_ || !is_of_batch || !operands.holds_data,
              "batched: batch norm in training needs the whole batch at once, but the batch was "
              "split or fell back to the loop. Remove the cause, or put the norm in eval mode");
  if (is_of_batch || call.get<bool>("use_input_stats").value_or(false)) {
    for (const char* name : {"running_mean", "running_var"}) {
      if (const Tensor running = call.tensor(name); running.defined()) {
        call[name] = before_write(running, {}, !is_of_batch && operands.is_hidden);
      }
    }
  }
}

Tensor Run::before_write(const Tensor& given, const Operands& operands, bool is_per_sequence) {
  if (storage_of(given) == nullptr) {
    return given;
  }
  reach(given, true);
  Tensor target = given;
  if (is_per_sequence && !is_jagged(given)) {
    const Memory::Block* block = memory_.find(storage_of(given));
    const bool holds_data = block != nullptr && block->holds_data;
    if (!memory_.own_copy(given).defined() &&
        (block == nullptr || !block->is_made || !memory_.copy_for_each(given, scope_->batch()))) {
      scope_->refuse("it writes each sequence's values into a dense tensor that it did not make");
    }
    memory_.block_of(given).written_at =
        memory_.tick(); // for the copies that stand for views of it
    target = memory_.own_copy(given);
    Memory::Block& copies = memory_.block_of(target);
    copies.is_made = true;
    copies.holds_data = copies.holds_data || holds_data;
  }
  const int64_t now = memory_.tick();
  for (const Tensor& written : {target, original_of(target)}) {
    if (written.defined()) {
      Memory::Block& block = memory_.block_of(written);
      if (block.is_dense && is_jagged(target) && scope_->hides()) {
        scope_->refuse("it writes each sequence's values into a dense tensor that they all share");
      }
      block.written_at = block.copied_at = now;
      block.holds_data = block.holds_data || operands.holds_data;
      if (!block.is_made && scope_->hides() && !scope_->is_resumed() && !has_communicated_) {
        journal_.keep(written);
      }
    }
  }
  return target;
}

// The op's rule, or else torch.vmap's, or else the op on each sequence.
Results Run::run_hidden(const Call& call, const OpFacts& facts, bool has_hidden_operand) {
  if (has_hidden_operand || facts.is_like_rule) {
    try {
      return call.run();
    } catch (const c10::Error& error) {
      // An op on a list may have written to some of its tensors.
      if (facts.is_like_rule || facts.changes_shape || facts.is_collective ||
          (facts.written[0] && call.arguments()[0].isList())) {
        scope_->refuse(first_line(error));
      }
    }
    if (const std::optional<Call> regular = with_equal_lengths_regular(call)) {
      return run_hidden(*regular, facts, true);
    }
    if (std::optional<Results> results = run_mapped(call, std::bind_front(&Run::vmap, this))) {
      return *std::move(results);
    }
  }
  return run_each_alone(call, entry_of(call.op()) != nullptr);
}

void Run::note(const Tensor& result, const Operands& operands, size_t original) {
  const StorageKey key = storage_of(result);
  if (key == nullptr || std::ranges::count(operands.storages, key) > 0 ||
      memory_.find(key) != nullptr) {
    return;
  }
  StorageKey source = nullptr;
  if (is_jagged(result) && impl_of(result).origin() && original < operands.storages.size()) {
    source = operands.storages[original];
    if (const Memory::Block* block = memory_.find(source);
        block != nullptr && block->source != nullptr) {
      source = block->source;
    }
  }
  Memory::Block& block = memory_.block_of(result);
  block = {block.storage, true, operands.holds_data, block.is_dense, 0, source, memory_.tick()};
}

Results Run::run(Call& call) {
  const OpFacts facts = facts_of(call.op());
  const bool hides = scope_->hides();
  if (facts.is_collective) {
    meet_collective(call);
  }
  if (hides && is_being_traced()) {
    scope_->refuse("it compiles a part of itself");
  }
  if (hides && saving_hook_count() > outer_hooks_) {
    meet_saving_hooks();
  }
  const bool is_random = facts.drawing != Drawing::None && Draws::is_drawing(call);
  TORCH_CHECK(!is_random || mapping_.may_draw, "vmap: ", call.name(),
              " draws random numbers, which over a jagged batch needs randomness=\"different\"");
  const bool draws = hides && is_random;
  if (draws && facts.drawing == Drawing::Decomposed) {
    const Enter watched(scope_.get());
    return decompose(call);
  }
  Operands operands = read(call.arguments(), facts.templates);
  const bool draws_for_each = draws && (mapping_.is_on || !Draws::is_shared(call));
  const bool has_ragged_size = hides && !operands.is_hidden && call.has_ragged_size();
  const bool is_per_sequence = hides && (operands.is_hidden || has_ragged_size || draws_for_each);
  operands.holds_data = operands.holds_data || draws_for_each;
  if (facts.has_statistics) {
    meet_statistics(call, operands);
  }
  const bool writes = facts.written.any() && !facts.changes_shape && !facts.has_statistics;
  for (size_t i = 0; writes && i < call.arguments().size(); ++i) {
    if (call.writes(i)) {
      replace_tensors(call.arguments()[i], [&](const Tensor& target) {
        return before_write(target, operands, is_per_sequence);
      });
    }
  }
  if (is_per_sequence && call.returns_view() && !is_jagged(call[0])) {
    share(call.tensor());
  }
  if (facts.precedes_set_data && hides && !was_made(call.tensor()) && !has_communicated_) {
    journal_.keep_memory_of(call.tensor());
  }
  // As in out[:, :j] = x, a write may follow.
  if (has_ragged_size && !facts.is_like_rule && call.returns_view()) {
    const Memory::Block* block = memory_.find(storage_of(call.tensor()));
    call[0] = block != nullptr && block->is_made
                  ? before_write(call.tensor(), {}, true)
                  : for_each_sequence(call.tensor(), scope_->batch());
    operands.storages[0] = storage_of(call.tensor());
  }

  const auto for_each = [&](const Call& own) {
    return run_hidden(
        own, facts,
        operands.is_hidden || (!own.arguments().empty() && is_jagged(own.arguments()[0])));
  };
  const bool takes_list = !call.arguments().empty() && call[0].isTensorList();
  Results results;
  if (is_per_sequence) {
    results = draws_for_each ? draws_.draw_for_each(call, facts.drawing, for_each) : for_each(call);
  } else if (draws) {
    results = draws_.draw_shared(call);
  } else {
    // Whatever jagged tensors these ops get or make have nothing to do with the scope.
    const Enter outside(nullptr);
    results = operands.lead.operand.defined() ? call.run() : call.finish();
  }

  for (size_t count = 0; const IValue& result : results) {
    visit_tensors(result, [&](const Tensor& x) { note(x, operands, takes_list ? count++ : 0); });
  }
  if (writes && memory_.has_copies()) {
    memory_.pass_history_back();
  }
  if ((is_per_sequence || operands.lead.operand.defined()) && !call.arguments().empty() &&
      facts.written.none()) {
    follow_batch(*scope_, call, facts, operands.lead, results);
  }
  return results;
}

Results Run::run_traced(Call& call) {
  const OpFacts facts = facts_of(call.op());
  Lead lead;
  bool is_hidden = false;
  call.for_each_tensor([&](const Tensor& x) {
    if (has_hidden_batch(x)) {
      is_hidden = true;
      lead.consider(*scope_, x);
    }
  });
  if (facts.drawing != Drawing::None && Draws::is_drawing(call) && !Draws::is_shared(call) &&
      !is_jagged(call[0])) {
    scope_->refuse("it draws random numbers in a shape of its own");
  }
  if (!is_hidden && !call.has_ragged_size()) {
    const Enter outside(nullptr);
    return call.finish();
  }
  if (call.writes(0) && !is_jagged(call[0])) {
    scope_->refuse("it writes each sequence's values into a dense tensor");
  }
  if (!is_hidden && !facts.is_like_rule && call.returns_view()) {
    call[0] = for_each_sequence(call.tensor(), scope_->sym_batch());
  }
  Results results;
  try {
    results = call.run();
  } catch (const c10::Error& error) {
    scope_->refuse(first_line(error));
  }
  if (!call.arguments().empty() && facts.written.none()) {
    follow_batch(*scope_, call, facts, lead, results);
  }
  return results;
}

void Run::serve(const c10::OperatorHandle& op, Stack* stack) {
  const Enter in_rule(scope_.get(), true);
  if (is_traced_) {
    return Call::serve(op, stack, [&](Call& call) { return run_traced(call); });
  }
  // The ops of a backward pass that the code has started are autograd's, not the code's own.
  if (torch::autograd::get_current_graph_task_id() != graph_task_ && !scope_->is_resumed()) {
    const Enter unwatched(Scope::current(), scope_->hides());
    return op.callBoxed(stack);
  }
  Call::serve(op, stack, [&](Call& call) { return run(call); });
}

void Run::write(Stack tensors, c10::function_ref<void(Stack)> body) {
  const Enter in_rule(scope_.get(), true);
  if (is_traced_) {
    if (!is_jagged(tensors[0]) &&
        std::ranges::any_of(tensors, [](const IValue& x) { return is_jagged(x); })) {
      scope_->refuse("it writes each sequence's values into a dense tensor");
    }
    return body(std::move(tensors));
  }
  const Operands operands = read(tensors, {});
  tensors[0] = before_write(tensors[0].toTensor(), operands, operands.is_hidden);
  if (!scope_->hides()) {
    const Enter outside(nullptr);
    return body(std::move(tensors));
  }
  if (saving_hook_count() > outer_hooks_) {
    meet_saving_hooks();
  }
  try {
    body(std::move(tensors));
  } catch (const c10::Error& error) {
    scope_->refuse(first_line(error));
  }
  memory_.pass_history_back();
}

} // namespace jagged
