#include "ops/aten/engine/each_alone.h"

#include "core/tensor/construct.h"
#include "core/tracing/front_end.h"
#include "ops/aten/engine/align.h"
#include "ops/aten/engine/sequence_calls.h"
#include "ops/aten/engine/write.h"

namespace jagged {
namespace {

using Tensors = std::vector<Tensor>;

// What one sequence gave. The tensors are those among the results, and then those written to.
struct Outcome {
  Results results;
  Tensors tensors;
  std::exception_ptr error;

  // Outcomes can be joined if this is the same for them.
  std::string kind() const {
    std::ostringstream text;
    text << std::hexfloat << static_cast<bool>(error);
    for (const IValue& result : results) {
      if (result.isDouble()) {
        text << ' ' << result.toDouble();
      } else if (!result.isTensor() && !result.isTensorList()) {
        text << ' ' << result;
      }
    }
    for (const Tensor& tensor : tensors) {
      text << ' ' << tensor.dim() << tensor.scalar_type();
    }
    return text.str();
  }
};

void require_one_kind(const Call& call, const std::vector<Outcome>& outcomes) {
  std::map<std::string, int64_t> kinds;
  std::vector<int64_t> answers;
  for (const Outcome& outcome : outcomes) {
    answers.push_back(kinds.try_emplace(outcome.kind(), std::ssize(kinds)).first->second);
  }
  if (Scope* scope = Scope::current(); scope != nullptr && kinds.size() > 1) {
    scope->split(c10::str("the sequences get different answers from ", call.name()), answers);
  }
  for (const Outcome& outcome : outcomes) {
    if (outcome.error) {
      std::rethrow_exception(outcome.error);
    }
  }
  TORCH_CHECK_NOT_IMPLEMENTED(kinds.size() == 1, call.name(),
                              ": every sequence must give as many tensors, of one rank and dtype, "
                              "but sequence ",
                              std::ranges::find(answers, 1) - answers.begin(),
                              " differs from the first");
}

// A dim is ragged if the sequences differ in it, or if it follows their lengths and cannot be the
// batch of one. Pieces that go into a `target` follow that.
Tensor joined(const Call& call, const SequenceCalls& calls, const Tensors& pieces,
              const Tensor& target) {
  const Tensor& first = pieces[0];
  Dims ragged, alike;
  for (int64_t d = 0; d < first.dim(); ++d) {
    const auto differs = [&](const Tensor& piece) { return piece.size(d) != first.size(d); };
    (std::ranges::any_of(pieces, differs) ? ragged : alike).push_back(d);
  }
  for (const int64_t d : alike) {
    if (target.defined() ? d < target.dim() && is_ragged(target.sym_size(d))
                         : first.size(d) != 1 && ragged.size() < calls.most_ragged_dims() &&
                               calls.follows_lengths(pieces, d)) {
      ragged.push_back(d);
    }
  }
  TORCH_CHECK_NOT_IMPLEMENTED(
      first.layout() == at::kStrided && !first.is_nested() && !first.is_quantized(), call.name(),
      ": every sequence must give a plain dense tensor, but got a ", first.toString());
  return with_batch_at(join_sequences(call.name(), pieces, ragged), BatchPosition::hidden());
}

// Also writes to the `targets`.
Results join_outcomes(const Call& call, const SequenceCalls& calls,
                      const std::vector<Outcome>& outcomes, const Tensors& targets) {
  const Tensors& firsts = outcomes[0].tensors;
  const auto column = [&](size_t k, const Tensor& target = {}) {
    Tensors pieces;
    std::ranges::transform(outcomes, std::back_inserter(pieces),
                           [&](const Outcome& outcome) { return outcome.tensors[k]; });
    return joined(call, calls, pieces, target);
  };
  const size_t count = firsts.size() - targets.size();
  for (size_t k = 0; k < targets.size(); ++k) {
    const Tensor value = column(count + k, targets[k]);
    TORCH_CHECK_NOT_IMPLEMENTED(same_sizes(value.sym_sizes(), targets[k].sym_sizes()), call.name(),
                                ": cannot resize a tensor of shape ", targets[k].sym_sizes());
    targets[k].copy_(value);
  }
  return Results(outcomes[0].results).map([&, next = size_t{0}](const Tensor& own) mutable {
    const size_t k = next++;
    for (size_t t = 0; t < targets.size(); ++t) {
      if (own.is_same(firsts[count + t])) {
        return targets[t];
      }
    }
    const Tensor result = column(k);
    const bool was_view = std::ranges::any_of(
        calls.operands(), [&](const auto& operand) { return shares_memory(own, operand.given); });
    return was_view && is_jagged(result) ? read_only(result, "the fallback") : result;
  });
}

} // namespace

Results each_alone(const Call& call, const std::function<void(Call&, int64_t)>& adjust) {
  Scope* scope = Scope::current();
  const SequenceCalls calls(call, scope != nullptr ? std::optional(scope->batch()) : std::nullopt);
  Tensors targets;
  for (size_t k = 0; k < call.arguments().size(); ++k) {
    if (call.writes(k)) {
      visit_tensors(call.arguments()[k], [&](const Tensor& x) { targets.push_back(x); });
    }
  }
  // Some dense ops fail on, or misread, strides that the code never gave them.
  const auto as_in_the_loop = [&](const SequenceCalls::Operand&, const Tensor& piece, size_t) {
    return call.returns_view() ? piece : piece.contiguous();
  };
  std::vector<Outcome> outcomes(calls.batch());
  for (int64_t i = 0; i < calls.batch(); ++i) {
    Outcome& outcome = outcomes[i];
    Tensors written; // copies, so that nothing changes unless all sequences succeed
    const auto prepare = [&](Call& dense) {
      for (size_t k = 0; k < dense.arguments().size(); ++k) {
        if (dense.writes(k)) {
          replace_tensors(dense.arguments()[k],
                          [&](const Tensor& x) { return written.emplace_back(x.clone()); });
        }
      }
      if (adjust) {
        adjust(dense, i);
      }
    };
    try {
      outcome.results = calls.run({i}, {.piece = as_in_the_loop, .call = prepare});
      outcome.tensors = tensors_in(outcome.results);
      outcome.tensors.insert(outcome.tensors.end(), written.begin(), written.end());
    } catch (const c10::Error&) {
      outcome.error = std::current_exception();
    }
  }
  require_one_kind(call, outcomes);

  try {
    return join_outcomes(call, calls, outcomes, targets);
  } catch (const c10::Error& error) {
    if (scope != nullptr) { // The code's handlers must get only the errors that the loop has.
      scope->refuse(error.what_without_backtrace());
    }
    throw;
  }
}

Results run_each_alone(const Call& call, bool has_rule) {
  Results results = each_alone(call);
  if (!tensors_in(results).empty() || call.schema().is_mutable()) {
    warn_of_loop(call, has_rule);
  }
  return results;
}

void warn_of_loop(const Call& call, bool has_rule, std::string_view manner) {
  const std::string message = c10::str(
      call.schema().name(), " runs on each sequence", manner, ", because ",
      has_rule ? "its rule does not cover these operands" : "it has no rule for jagged tensors");
  if (const FrontEnd* binding = front_end.load()) {
    binding->warn_of_fallback(message);
  } else {
    TORCH_WARN(message);
  }
}

} // namespace jagged
