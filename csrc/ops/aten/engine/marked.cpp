#include "ops/aten/engine/marked.h"

#include "ops/aten/engine/flattened.h"
#include "ops/aten/engine/following.h"
#include "ops/aten/engine/sequence_calls.h"

#include <ranges>

namespace jagged {
namespace {

bool is_marked(const Tensor& x) {
  return marks_of(x) != nullptr || (is_jagged(x) && impl_of(x).origin());
}

struct Operand {
  Tensor given, plain;
  Marks marks;
  bool is_written = false;
};

void refuse_scaled_index(const Call& call) {
  for (size_t i = 1;
       const c10::Argument& argument : std::span(call.schema().arguments()).subspan(1)) {
    visit_tensors(call.arguments()[i++], [&](const Tensor& x) {
      TORCH_CHECK(
          !argument.name().starts_with("ind") || marks_of(x) == nullptr || !marks_of(x)->is_scaled,
          call.name(),
          ": the index was made by multiplying a batch of integers by a ragged size, as in "
          "arange(batch) * j. That finds a sequence's rows only if all lengths are equal. "
          "Use x.offsets()[:-1] for where they start, or torch_jagged.batched");
    });
  }
}

// An op with no tensor to give, or one that changes a shape, is about the tensor itself.
bool takes_aliases(const Call& call) {
  const auto gives_tensors = [](const c10::Argument& result) {
    return result.type()->kind() == c10::TypeKind::TensorType ||
           result.type()->kind() == c10::TypeKind::ListType;
  };
  return !call.op().hasTag(at::Tag::inplace_view) &&
         (call.schema().is_mutable() ||
          std::ranges::any_of(call.schema().returns(), gives_tensors));
}

Tensor with_marks_after(const Tensor& result, Call& call, std::span<const Operand> operands) {
  Marks marks;
  for (const Operand& operand : operands) {
    if (result.is_same(operand.plain)) {
      return operand.given;
    }
    if (!storage_beneath(result)) {
      return result;
    }
    if (operand.marks.origin && !operand.plain.is_same(operand.given)) {
      follow_marks(result, operand.plain, operand.marks.origin);
    }
    if (operand.marks.origin && shares_memory(result, operand.plain)) {
      marks.origin = operand.marks.origin;
    }
    if (operand.marks.flattened && (!marks.flattened || !marks.flattened->is_exact)) {
      const auto own = flattened_after(call, operand.plain, *operand.marks.flattened, result);
      marks.flattened = own ? own : marks.flattened;
    }
    marks.is_scaled = marks.is_scaled ||
                      (operand.marks.is_scaled && at::isIntegralType(result.scalar_type(), false));
  }
  if (marks.origin && !origin_of(result)) {
    set_origin(result, marks.origin);
  }
  if (const Marks* own = marks_of(result)) {
    marks.flattened = own->flattened ? own->flattened : marks.flattened;
  }
  marks.origin = is_jagged(result) ? nullptr : origin_of(result);
  set_marks(result, std::move(marks));
  return result;
}

} // namespace

bool has_marked_argument(const c10::OperatorHandle& op, const torch::jit::Stack& stack) {
  bool found = false;
  for (const IValue& argument : torch::jit::last(stack, op.schema().arguments().size())) {
    visit_tensors(argument, [&](const Tensor& x) { found = found || is_marked(x); });
  }
  return found;
}

Results run_marked(Call& call, c10::function_ref<Results(Call&)> next) {
  // A rule's own ops, and a scope's, need only the operands without their marks.
  const bool is_users = !is_in_rule() && Scope::current() == nullptr;
  const bool is_aliased = takes_aliases(call);
  const bool is_recorded = c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::Tracer);
  // A composite op, such as reshape or contiguous, may copy what it is declared to view.
  const bool only_views = call.returns_view() && !call.op().hasKernelForDispatchKey(
                                                     c10::DispatchKey::CompositeImplicitAutograd);
  // An embedding is a flattened batch only if it is marked as one.
  if (is_users && call[0].isTensor() && !is_jagged(call[0]) &&
      (call.find("weight") == nullptr || is_marked(call.tensor()))) {
    refuse_scaled_index(call);
  }
  c10::SmallVector<Operand, 2> operands;
  for (size_t i = 0; i < call.arguments().size(); ++i) {
    replace_tensors(call.arguments()[i], [&](const Tensor& x) {
      if (!is_marked(x)) {
        return x;
      }
      Operand operand{
          x, x, marks_of(x) != nullptr ? *marks_of(x) : Marks(),
          call.writes(i) || call.schema().arguments()[i].name().starts_with("running_")};
      operand.marks.origin = origin_of(x);
      if (const Scope* scope = Scope::watching()) {
        scope->watcher.load()->reach(behind(x), operand.is_written);
      }
      bring_up_to_date(x, operand.is_written     ? Reading::All
                          : i == 0 && only_views ? Reading::Nothing
                                                 : Reading::Own);
      // Autograd must keep no copy's marks, since they lead back to the original's history.
      if (is_aliased && !is_recorded && !is_jagged(x) &&
          (operand.marks.origin || !operand.is_written)) {
        operand.plain = unmarked_alias(x);
      }
      return operands.emplace_back(std::move(operand)).plain;
    });
  }
  Call about = call;
  std::optional<Tensor> regrouped;
  if (is_users && call[0].isTensor() && call[0].toTensor().is_same(operands[0].plain) &&
      operands[0].marks.flattened) {
    regrouped = regroup(call, *operands[0].marks.flattened);
  }
  const auto is_dense_copy = [&](const Operand& operand) {
    return is_aliased && operand.is_written && operand.marks.origin && !is_jagged(operand.given);
  };
  for (const Operand& operand : operands | std::views::filter(is_dense_copy)) {
    require_writable(operand.given);
  }
  for (const Operand& operand : operands | std::views::filter(is_dense_copy)) {
    for (const Operand& other : operands | std::views::filter(is_dense_copy)) {
      TORCH_CHECK(other.marks.origin == operand.marks.origin ||
                      !shares_memory(original_of(other.given), original_of(operand.given)),
                  call.name(),
                  ": cannot write to two copies of one jagged tensor at once, since one could undo "
                  "the other. Write to them in turn");
    }
  }
  Results results = regrouped ? Results(*regrouped) : next(call);
  for (const Operand& operand : operands | std::views::filter(is_dense_copy)) {
    pass_on_write(operand.given);
  }
  if (!is_users) {
    for (Operand& operand : operands) {
      operand.marks = {is_jagged(operand.given) ? nullptr : operand.marks.origin};
    }
  }
  // As in index += arange(batch) * j.
  const bool is_scaled =
      std::ranges::any_of(operands, [](const Operand& x) { return x.marks.is_scaled; });
  return std::move(results).map([&](const Tensor& result) {
    Tensor marked = with_marks_after(result, about, operands);
    if (is_scaled && marks_of(marked) != nullptr &&
        at::isIntegralType(marked.scalar_type(), false) && !marks_of(marked)->is_scaled) {
      Marks marks = *marks_of(marked);
      marks.is_scaled = true;
      set_marks(marked, std::move(marks));
    }
    return marked;
  });
}

Results with_marks(Results results, const Call& call, const Facts& facts) {
  const Tensor& x = call.arguments()[0].toTensor();
  const auto is_copy = [&](const Tensor& result) { return !shares_memory(result, x); };
  bool needs_marks = false;
  for (const IValue& value : results) {
    visit_tensors(value, [&](const Tensor& result) {
      needs_marks = needs_marks || (!is_jagged(result) && (facts.flattens || is_copy(result)));
    });
  }
  if (!needs_marks) {
    return results;
  }
  size_t count = 0;
  return std::move(results).map([&](const Tensor& result) {
    const size_t place = count++;
    if (is_jagged(result)) {
      return result;
    }
    Tensor marked = result;
    if (is_copy(result) && (facts.views_if_dense == nullptr || facts.views_if_dense(x, result))) {
      Call again = call;
      again[0] = IValue();
      const Selector select = [again, place](const Tensor& whole) {
        return tensors_in(again.on(whole))[place];
      };
      Putter put;
      if (facts.put != nullptr) {
        put = [again, own = facts.put](const Tensor& whole, const Tensor& value) mutable {
          return own(again, whole, value);
        };
      }
      marked = in_place_of_view(result, x, select, std::move(put));
    }
    if (const auto flattened = facts.flattens ? flattened_from(x, result) : std::nullopt) {
      set_marks(marked, {origin_of(marked), flattened});
    }
    return marked;
  });
}

void link_to_originals(const Results& results, const Call& call) {
  const IValue& first = call.arguments()[0];
  size_t count = 0;
  for (const IValue& result : results) {
    visit_tensors(result, [&](const Tensor& copy) {
      const size_t place = count++;
      if (!copy.key_set().has(kRuleKey) || !origin_of(copy)) {
        return;
      }
      if (!lacks_original(copy)) {
        return first.isTensor() ? note_as_fresh(copy, first.toTensor()) : void();
      }
      // The n-th result of an op on a list, such as meshgrid, stands for its n-th operand.
      const size_t own = first.isTensor() ? 0 : place;
      const Tensor x = first.isTensor() ? first.toTensor() : first.toListRef()[own].toTensor();
      Call again = call;
      again.map_tensors([&](const Tensor& other) {
        return other.requires_grad() && !other.is_same(x) ? other.detach() : other;
      });
      follow(copy, x, [again, own, place](const Tensor& whole) {
        Call repeated = again;
        repeated.map_tensors(
            [&, next = size_t{0}](const Tensor& t) mutable { return next++ == own ? whole : t; });
        return tensors_in(repeated.finish())[place];
      });
    });
  }
}

Results with_marks_of_rows(Results results, Call& call) {
  if (!is_jagged(call[0]) || !position_of(call[0].toTensor()).is_first()) {
    return results;
  }
  const RaggednessPtr groups = structure_of(call[0].toTensor()).first().lengths->groups();
  const Dims dims = groups ? call.dims(call.tensor().dim()) : Dims();
  if (dims.empty() || std::ranges::count(dims, 0) > 0) {
    return results;
  }
  return std::move(results).map([&](const Tensor& result) {
    if (const auto flattened = is_jagged(result) ? std::nullopt : flattened_from(groups, result)) {
      set_marks(result, {origin_of(result), flattened});
    }
    return result;
  });
}

} // namespace jagged
