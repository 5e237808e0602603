#include "ops/aten/engine/on_stored_values.h"

#include "ops/aten/engine/recycled_result.h"
#include "ops/aten/engine/write.h"

namespace jagged {
namespace {

bool are_stored_alike(const Tensor& a, const Tensor& b) {
  const Structure &ours = structure_of(a), &theirs = structure_of(b);
  return ours.raggedness == theirs.raggedness && ours.dim == theirs.dim && ours.box == theirs.box &&
         ours.minor_dims == theirs.minor_dims && ours.batch == theirs.batch && a.dim() == b.dim();
}

// Whether the dense tensor broadcasts against the values as it does against x.
bool spares_ragged_dims(const Tensor& dense, const Tensor& x) {
  const Structure& structure = structure_of(x);
  const int64_t missing = x.dim() - dense.dim();
  for (int64_t d = 0; missing >= 0 && d < dense.dim(); ++d) {
    if (structure.is_ragged(structure.batch.stored_dim(d + missing)) &&
        !is_number(dense.sym_size(d), 1)) {
      return false;
    }
  }
  return missing >= 0;
}

// The first jagged operand, if all operands fit it.
Tensor model_of(Call& call, const Facts& facts) {
  Tensor model;
  call.for_each_tensor([&](const Tensor& x) {
    if (!model.defined() && is_jagged(x)) {
      model = x;
    }
  });
  if (!has_hidden_batch(model) || model.dim() == 0 || call.has_ragged_size() ||
      (call.schema().is_mutable() &&
       (!call.writes(0) || !is_jagged(call[0]) || is_accumulating_gradient())) ||
      (facts.last_dims != nullptr &&
       !structure_of(model).ends_in_regular(facts.last_dims(call), model.dim()))) {
    return {};
  }
  bool fits = true;
  call.for_each_tensor([&](const Tensor& x) {
    fits =
        fits && (is_jagged(x) ? are_stored_alike(x, model)
                              : *facts.dims == 0 && !x.is_nested() && spares_ragged_dims(x, model));
  });
  return fits ? model : Tensor();
}

// Makes the call name dims of the values. Returns them as stored dims, if they are all regular.
std::optional<Dims> name_dims_of_values(Call& call, const Facts& facts, const Tensor& model) {
  const Structure& structure = structure_of(model);
  Dims stored;
  for (const std::string_view name : names_in(facts.dims)) {
    Dims dims = call.dims(model.dim(), name);
    for (int64_t& d : dims) {
      d = stored.emplace_back(structure.batch.stored_dim(d)) - 1;
    }
    if (dims.empty() ||
        std::ranges::any_of(stored, [&](int64_t d) { return structure.is_ragged(d); })) {
      return std::nullopt;
    }
    call[name] = call[name].isList() ? IValue(at::IntArrayRef(dims)) : IValue(dims[0]);
  }
  return stored;
}

} // namespace

std::optional<Results> run_on_stored_values(Call& call, const Facts& facts) {
  const Tensor model = facts.handling == Handling::Aligned ? model_of(call, facts) : Tensor();
  if (!model.defined()) {
    return std::nullopt;
  }
  Call dense = call;
  const std::optional<Dims> dims = name_dims_of_values(dense, facts, model);
  if (!dims) {
    return std::nullopt;
  }
  const auto values_of = [](const Tensor& x) { return is_jagged(x) ? unwrap(x).values : x; };
  if (call.writes(0)) {
    write_into(model, [&](const Jagged& target) {
      dense[0] = target.values;
      dense.map_tensors(values_of);
      dense.finish();
    });
    return model;
  }
  const auto structure_for = [&, rank = impl_of(model).values().dim()](const Tensor& values,
                                                                       const Structure& given) {
    return values.dim() < rank ? given.after_remove(*dims) : given;
  };
  if (call.returns_view()) {
    const ReplayViews replay;
    dense[0] = unwrap_view(model).values;
    return dense.finish().map([&](const Tensor& values) {
      return view_of(model, {values, structure_for(values, structure_of(model))});
    });
  }
  dense.map_tensors(values_of);
  const Tensor given =
      dense[0].isTensor() && call[0].toTensor().is_same(model) ? dense.tensor() : Tensor();
  Results results = finish_recycling(dense);
  const Structure packed = structure_of(model).packed();
  for (IValue& result : results) {
    // A total of all rows, and a view that the op does not declare, need the op's rule.
    if (!result.isTensor() || result.toTensor().dim() == 0 ||
        (shares_memory(result.toTensor(), model) && !result.toTensor().is_same(given))) {
      return std::nullopt;
    }
    const Structure structure = structure_for(result.toTensor(), packed);
    result = result.toTensor().is_same(given) ? model : wrap({result.toTensor(), structure});
  }
  return results;
}

} // namespace jagged
