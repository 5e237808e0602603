#include "ops/aten/engine/undecided.h"

#include "ops/aten/engine/recorded_step.h"
#include "ops/aten/engine/write.h"

#include <c10/util/ScopeExit.h>

#include <ranges>
#include <unordered_set>

namespace jagged {
namespace {

using torch::jit::Stack;

// A guess that needs this many steps is final, so that a loop cannot fill the memory.
constexpr size_t kMostSteps = 256;

// Guards every Tape and Member. No op runs and no tensor is freed while it is held, since either
// may wait for Python's lock.
std::mutex tapes_mutex;

// The computation that this thread is in. The ops that it calls are not recorded.
struct Attempt {
  bool may_guess = true;
  bool guessed = false;
  int64_t open_size = 0; // see JaggedImpl::open_size
};
thread_local Attempt* attempt = nullptr;

Results run_attempt(Attempt& state, c10::function_ref<Results()> body) {
  const auto restore =
      c10::make_scope_exit([outer = std::exchange(attempt, &state)] { attempt = outer; });
  return body();
}

using Steps = std::vector<std::shared_ptr<const RecordedStep>>;

struct Member;

// The tensors that stand or fall with one guess, and how they were made.
struct Tape {
  Steps steps;
  std::vector<std::weak_ptr<Member>> members;
};
using TapePtr = std::shared_ptr<Tape>;

struct Member final : Guess {
  static inline std::atomic<TensorId> count = 0;
  const TensorId id = count++;
  std::atomic<bool> in_doubt = true;
  TapePtr tape; // null once the guess is final
  Tensor replaced_by;
  // As its step left it.
  const int64_t version;
  const bool requires_grad;
  const torch::autograd::Node* const history;

  explicit Member(const Tensor& x)
      : version(version_of(x)), requires_grad(x.requires_grad()), history(x.grad_fn().get()) {}

  // Whether autograd knows something of the tensor that no step records, and that a replacement
  // would lack: that it is a leaf or an autograd.Function's result, or has hooks.
  bool is_known_to_autograd(const Tensor& x) const {
    if (version_of(x) != version) { // a recorded write has given it a new history
      return x.requires_grad() && !x.is_view() && x.is_leaf();
    }
    const auto& node = x.grad_fn();
    return x.requires_grad() != requires_grad || node.get() != history ||
           (node && (x.retains_grad() || !node->tensor_pre_hooks().empty()));
  }

  TapePtr open_tape() const {
    const std::scoped_lock lock(tapes_mutex);
    return tape;
  }
  Tensor replacement() const override {
    const std::scoped_lock lock(tapes_mutex);
    return replaced_by;
  }
  void settle() override;
  void extend_to(const Tensor& detached) override;
};

Member* member_of(const Tensor& x) {
  return is_jagged(x) ? static_cast<Member*>(impl_of(x).guess().get()) : nullptr;
}

TapePtr tape_of(const Tensor& x) {
  return member_of(x) != nullptr ? member_of(x)->open_tape() : nullptr;
}

// Ends the doubt. With no replacements, the guess was right.
void close(const TapePtr& tape, const Replacements& replacements = {}) {
  Steps steps;
  std::vector<std::shared_ptr<Member>> members;
  const std::scoped_lock lock(tapes_mutex);
  steps.swap(tape->steps);
  for (const std::weak_ptr<Member>& weak : std::exchange(tape->members, {})) {
    if (const auto& member = members.emplace_back(weak.lock())) {
      const auto found = replacements.find(member->id);
      member->replaced_by = found != replacements.end() ? found->second : Tensor();
      member->in_doubt = member->replaced_by.defined();
      member->tape = nullptr;
    }
  }
}

// Those of the steps that a tensor which still exists depends on.
Steps needed_steps(const Steps& all, std::unordered_set<TensorId> needed) {
  Steps kept;
  for (auto step = all.rbegin(); step != all.rend(); ++step) {
    if ((*step)->writes || std::ranges::any_of((*step)->outputs, [&](TensorId id) {
          return id != kNoId && needed.contains(id);
        })) {
      std::ranges::copy((*step)->inputs(), std::inserter(needed, needed.end()));
      kept.push_back(*step);
    }
  }
  std::ranges::reverse(kept);
  return kept;
}

// Puts a step, its jagged results and all that it read on one tape. A result that is among `given`
// keeps the guess that it has.
void append(RecordedStep step, const Results& results, const std::vector<TapePtr>& tapes,
            const Stack& given = {}) {
  const auto joined = std::make_shared<Tape>();
  std::vector<std::shared_ptr<Member>> members;
  for (const IValue& result : results) {
    visit_tensors(result, [&](const Tensor& x) {
      bool is_new = is_jagged(x);
      for (const IValue& argument : given) {
        visit_tensors(argument, [&](const Tensor& other) { is_new = is_new && !x.is_same(other); });
      }
      if (is_new) {
        impl_of(x).set_guess(members.emplace_back(std::make_shared<Member>(x)));
      }
      step.outputs.push_back(is_new ? members.back()->id : kNoId);
    });
  }
  Steps all;
  const auto last = std::make_shared<const RecordedStep>(std::move(step));
  std::unique_lock lock(tapes_mutex);
  for (const TapePtr& tape : tapes) {
    std::ranges::move(std::exchange(tape->steps, {}), std::back_inserter(all));
    for (const std::weak_ptr<Member>& weak : std::exchange(tape->members, {})) {
      members.push_back(weak.lock());
    }
  }
  all.push_back(last);
  std::erase(members, nullptr);
  std::unordered_set<TensorId> alive;
  for (const auto& member : members) {
    member->tape = joined;
    joined->members.push_back(member);
    alive.insert(member->id);
  }
  joined->steps = needed_steps(all, std::move(alive));
  const bool is_full = joined->steps.size() > kMostSteps;
  lock.unlock();
  if (is_full) {
    close(joined);
  }
}

void Member::settle() {
  if (const TapePtr open = open_tape()) {
    close(open);
  }
}

void Member::extend_to(const Tensor& detached) {
  if (const TapePtr open = open_tape(); open && attempt == nullptr) {
    const Computation detach = [](const Stack& arguments) {
      return without_history(arguments[0].toTensor());
    };
    append({detach, {detached}, {}, [&](const Tensor&) { return id; }}, detached, {open});
  }
}

// Adds what each of the tape's tensors is when the batch dim stays hidden.
void replay(const TapePtr& tape, Replacements& made) {
  const Steps steps = [&] {
    const std::scoped_lock lock(tapes_mutex);
    return tape->steps;
  }();
  for (const auto& step : steps) {
    Attempt state{.may_guess = false};
    size_t count = 0;
    for (const IValue& result : run_attempt(state, [&] { return step->run(made); })) {
      visit_tensors(result,
                    [&](const Tensor& tensor) { made[step->outputs.at(count++)] = tensor; });
    }
    TORCH_CHECK(count == step->outputs.size(), "the number of results depends on the reading");
  }
}

void replace_arguments(Stack& arguments, c10::function_ref<Tensor(const Tensor&)> f) {
  for (IValue& argument : arguments) {
    replace_tensors(argument, f);
  }
}

// current(), once it is sure that no gradient is lost by it.
Tensor checked_current(const Tensor& x) {
  if (Member* member = member_of(x);
      member != nullptr && member->in_doubt && member->is_known_to_autograd(x)) {
    TORCH_CHECK(
        !member->replacement().defined(), "a tensor of shape ", x.sym_sizes(),
        " was made from sizes, and one of its dims has the batch's size by chance. It cannot "
        "be given hooks or made to require grad after it has met a batch. Clone it first");
    member->settle();
  }
  return current(x);
}

// What the operands of a computation say about its guesses.
struct Survey {
  std::vector<TapePtr> tapes; // the tape of the operand with the fewest dims first
  std::vector<TapePtr> written;
  bool meets_batch = false;
  bool must_decide = false; // it meets a real batch, or writes to a tensor that is on no tape

  Survey(const Stack& arguments, const Usage& usage) {
    std::vector<std::pair<int64_t, TapePtr>> ranked;
    for (size_t i = 0; i < arguments.size(); ++i) {
      visit_tensors(arguments[i], [&](const Tensor& tensor) {
        if (usage.templates[i]) {
          return;
        }
        if (TapePtr tape = tape_of(tensor)) {
          written.insert(written.end(), usage.written[i] ? 1 : 0, tape);
          ranked.emplace_back(tensor.dim(), std::move(tape));
        } else {
          meets_batch = meets_batch || (is_jagged(tensor) && !has_hidden_batch(tensor));
          must_decide = must_decide || meets_batch || usage.written[i];
        }
      });
    }
    std::ranges::stable_sort(ranked, {}, [](const auto& pair) { return pair.first; });
    for (const auto& [rank, tape] : ranked) {
      if (std::ranges::count(tapes, tape) == 0) {
        tapes.push_back(tape);
      }
    }
  }
};

struct Outcome {
  Results results;
  Attempt attempt;
};

// Tries the stored reading, and then the hidden one of more and more tapes. It changes `arguments`
// to those that worked.
Outcome run_either(Stack& arguments, const Usage& usage, const Computation& compute) {
  const auto run = [&](const Stack& given) {
    Attempt state;
    Results results = run_attempt(state, [&] { return compute(given); });
    return Outcome{std::move(results), state};
  };
  try {
    return run(arguments);
  } catch (const c10::Error&) {
    const Survey survey(arguments, usage);
    Replacements made;
    for (size_t count = 1; count <= survey.tapes.size(); ++count) {
      try {
        replay(survey.tapes[count - 1], made);
        Stack others = arguments;
        replace_arguments(others, [&](const Tensor& x) {
          const auto found = member_of(x) != nullptr ? made.find(member_of(x)->id) : made.end();
          return found != made.end() ? found->second : x;
        });
        Outcome outcome = run(others);
        if (usage.written.any()) {
          for (const TapePtr& tape : std::span(survey.tapes).first(count)) {
            if (std::ranges::count(survey.written, tape) > 0) {
              close(tape, made);
            }
          }
        } else if (usage.returns_view) {
          outcome.results = std::move(outcome.results).map([](const Tensor& x) {
            return is_jagged(x) ? read_only(x, "a view of a tensor whose batch dim is unclear") : x;
          });
        }
        arguments = std::move(others);
        return outcome;
      } catch (const c10::Error&) {
        continue; // if no reading works, the first error is the one to show
      }
    }
    throw;
  }
}

// A dense result shows which reading was taken, unless there is one sequence and it is a copy.
bool can_wait(const Results& results, const Stack& arguments, const Usage& usage) {
  bool dense = false;
  for (const IValue& result : results) {
    dense = dense || (!result.isTensor() && !result.isTensorList());
    visit_tensors(result, [&](const Tensor& tensor) { dense = dense || !is_jagged(tensor); });
  }
  bool single = true;
  for (const IValue& argument : arguments) {
    visit_tensors(argument, [&](const Tensor& x) {
      single = single && (!is_jagged(x) || known_equal(structure_of(x).raggedness->batch(), 1));
    });
  }
  return !dense || (single && !usage.returns_view);
}

// With the batch's size in the open dim, an op whose choice cannot wait would take that dim for the
// batch. So that a program has one meaning, such an op raises for any other size.
void pass_on_open_size(const Results& results, const Stack& arguments, const Usage& usage,
                       int64_t size) {
  Tensor model;
  for (size_t i = 0; i < arguments.size(); ++i) {
    visit_tensors(arguments[i], [&](const Tensor& x) {
      if (!usage.templates[i] && is_jagged(x) && impl_of(x).open_size() != 0) {
        model = x;
        size = impl_of(x).open_size();
      }
    });
  }
  const auto has_size = [&](const Tensor& x) {
    return std::ranges::any_of(x.sym_sizes(),
                               [&](const SymInt& own) { return is_number(own, size); });
  };
  bool waits = true;
  for (const IValue& result :
       size != 0 ? std::span<const IValue>(results) : std::span<const IValue>()) {
    waits = waits && (result.isTensor() || result.isTensorList());
    visit_tensors(result, [&](const Tensor& x) {
      waits = waits && is_jagged(x) && !position_of(x).is_uniform();
      // An op that sums over the dim, or divides it, would not have worked on a batch.
      const bool is_gone =
          waits && model.defined() && x.dim() != model.dim() && has_size(model) && !has_size(x);
      waits = waits && !(is_gone && usage.returns_view && x.dim() < model.dim());
      if (waits && !is_gone) {
        impl_of(x).set_open_size(size);
      }
    });
  }
  if (!waits) {
    refuse_open_size(usage.name, size);
  }
}

} // namespace

void refuse_open_size(std::string_view op, const SymInt& size) {
  TORCH_CHECK(
      false, op, ": a dim of size ", size,
      " meets a ragged size where the batch could be. It would be taken for the batch if it "
      "had the batch's size, so it must have that size or 1. If it is not the batch, put a "
      "dim of size 1 before it, as in t[None], or use torch_jagged.batched");
}

bool is_in_doubt(const Tensor& x) {
  return member_of(x) != nullptr && member_of(x)->in_doubt;
}

Results with_either_reading(Stack arguments, const Usage& usage, const Computation& compute) {
  if (attempt != nullptr || usage.is_query || Scope::current() != nullptr) {
    replace_arguments(arguments, current);
    return compute(std::move(arguments));
  }
  replace_arguments(arguments, checked_current);
  RandomState before = usage.is_random ? random_state(arguments) : RandomState();
  const auto [results, state] = run_either(arguments, usage, compute);
  const Survey survey(arguments, usage);
  if (!survey.meets_batch) {
    pass_on_open_size(results, arguments, usage, state.open_size);
  }
  if (!state.guessed && survey.tapes.empty()) {
    return results;
  }
  if (survey.must_decide || !can_wait(results, arguments, usage)) {
    // A write through a dense view would be on no tape.
    const bool gives_dense_view = usage.returns_view && !survey.must_decide;
    std::ranges::for_each(gives_dense_view ? survey.tapes : survey.written,
                          [](const TapePtr& tape) { close(tape); });
  } else {
    const auto id_of = [](const Tensor& x) { return tape_of(x) ? member_of(x)->id : kNoId; };
    append({compute, arguments, usage, id_of, std::move(before)}, results, survey.tapes, arguments);
  }
  return results;
}

BatchPosition guess_position(SymIntArrayRef sizes, const SymInt& batch,
                             c10::function_ref<bool(int64_t)> is_new, int64_t preferred) {
  if (Scope::current() != nullptr || (attempt != nullptr && !attempt->may_guess)) {
    return BatchPosition::hidden();
  }
  // With one sequence, a dim of size 1 after a ragged one is nearly always there to broadcast.
  const bool time_first = !sizes.empty() && is_ragged(sizes[0]) && !known_equal(batch, 1);
  for (const int64_t d : {preferred, int64_t{time_first ? 1 : 0}}) {
    if (d < std::ssize(sizes) && is_new(d) && is_number(sizes[d], batch)) {
      if (attempt != nullptr) {
        attempt->guessed = true;
      }
      return BatchPosition::at(d);
    }
  }
  if (const int64_t d = sizes.empty() || !is_ragged(sizes[0]) ? 0 : 1;
      attempt != nullptr && d < std::ssize(sizes) && is_new(d) && !is_ragged(sizes[d])) {
    const int64_t size = sizes[d].maybe_as_int().value_or(1);
    attempt->open_size = size > 1 ? size : attempt->open_size;
  }
  return BatchPosition::hidden();
}

} // namespace jagged
