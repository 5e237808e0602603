#include "ops/aten/engine/lists.h"

#include "ops/aten/engine/fallback.h"
#include "ops/aten/engine/sequence_calls.h"
#include "ops/aten/engine/write.h"

namespace jagged {
namespace {

Dims named_dims(Call& call, const Facts& facts, int64_t rank) {
  Dims named;
  for (const std::string_view name : names_in(facts.dims)) {
    named.append(call.dims(rank, name));
  }
  return named;
}

bool leaves_alone(Call& call, const Facts& facts, const Level& level) {
  const Dims dims = named_dims(call, facts, level.rank());
  bool fits = !call.writes(0) || has_levels(call.tensor());
  for (const std::string_view name : names_in(facts.weights)) {
    fits = fits && (call.find(name) == nullptr || !is_jagged(call[name]));
  }
  return fits && (!dims.empty() || *facts.dims == 0) &&
         std::ranges::none_of(dims, [&](int64_t d) { return d == 0 || d == level.dim(); }) &&
         level.dim() < level.rank() - (facts.last_dims != nullptr ? facts.last_dims(call) : 0);
}

// The inner lists get the fallback that they would get as a batch of their own.
Results run_or_fall_back(Call& call) {
  try {
    return call.run();
  } catch (const c10::NotImplementedError& error) {
    if (!may_fall_back(call.schema()) || has_lists(call) || Scope::current() != nullptr) {
      throw;
    }
    return fall_back(call, error.what_without_backtrace());
  }
}

} // namespace

bool has_lists(const Call& call) {
  bool found = false;
  call.for_each_tensor([&](const Tensor& x) { found = found || has_levels(x); });
  return found;
}

Level level_of(const Call& call) {
  int64_t rank = 0;
  Tensor model;
  call.for_each_tensor([&](const Tensor& x) {
    rank = std::max(rank, x.dim());
    if (has_levels(x) &&
        (!model.defined() || structure_of(x).first().dim < structure_of(model).first().dim ||
         structure_of(model).first().lengths->known_uniform(1))) {
      model = x;
    }
  });
  return {call.name(), structure_of(model).first(), rank};
}

Results on_rows(Call& call, Level level, const Facts& facts) {
  const Dims dims = named_dims(call, facts, level.rank());
  Call inner = call;
  c10::SmallVector<std::pair<Tensor, Tensor>, 3> operands; // each with its rows
  for (size_t i = 0; const c10::Argument& argument : call.schema().arguments()) {
    IValue& value = inner.arguments()[i++];
    if (!is_listed(argument.name(), facts.weights)) {
      replace_tensors(value, [&](const Tensor& x) {
        const auto* known = std::ranges::find_if(
            operands, [&](const auto& other) { return other.first.is_same(x); });
        return (known != operands.end() ? *known : operands.emplace_back(x, level.operand(x)))
            .second;
      });
    }
  }
  inner.map_ragged_sizes([&](const SymInt& size) { return level.size(size); });
  const bool returns_view = call.returns_view();
  Results results = run_or_fall_back(inner).map([&](const Tensor& rows) {
    for (const auto& [given, own] : operands) {
      if (rows.is_same(own) && has_levels(given)) {
        return given;
      }
    }
    if (rows.dim() == 0) { // such as a loss that has been reduced
      return rows;
    }
    Axis axis = level.axis();
    if (facts.drops_dims && rows.dim() < level.rank()) {
      axis.dim -= std::ranges::count_if(dims, [&](int64_t d) { return d < level.dim(); });
    }
    if (is_jagged(rows) && (returns_view || impl_of(rows).origin())) {
      return batch_as_rows(rows, axis);
    }
    return new_batch_as_rows(
        returns_view && shares_memory(rows, call.tensor()) ? rows.clone() : rows, axis);
  });
  return as_views(std::move(results), call);
}

Results as_views(Results results, const Call& call) {
  if (!call.returns_view()) {
    return results;
  }
  const Tensor x = call.tensor();
  return std::move(results).map([&, count = size_t{0}](const Tensor& result) mutable {
    const size_t place = count++;
    if (!is_jagged(result) || impl_of(result).origin() || shares_memory(result, x)) {
      return result;
    }
    Call again = call;
    again[0] = IValue();
    return in_place_of_view(result, x, [again, place](const Tensor& whole) {
      return tensors_in(again.on(whole))[place];
    });
  });
}

void make_boxes(Call& call) {
  call.map_tensors([&](const Tensor& x) {
    const Tensor box = as_box(call.name(), x);
    return has_levels(x) && structure_of(x).raggedness->has_holes()
               ? read_only(wrap(unwrap(box)), "a list of lists with holes")
               : box;
  });
}

Results as_boxes(Call& call) {
  const IValue first = call[0];
  make_boxes(call);
  Results results = call.run();
  return call.writes(0) && !results.empty() ? Results::of(first) : results;
}

Results run_on_lists(Call& call, const Facts& facts, RuleFunction function) {
  if (facts.takes_any_structure()) {
    return function(call);
  }
  if (facts.handling == Handling::Aligned) {
    if (Level level = level_of(call); leaves_alone(call, facts, level)) {
      return on_rows(call, std::move(level), facts);
    }
  }
  return facts.on_lists != nullptr ? facts.on_lists(call, function) : as_boxes(call);
}

} // namespace jagged
