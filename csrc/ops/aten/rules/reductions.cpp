// Reductions over any set of dims.
#include "core/layout/required_ops.h"
#include "ops/aten/engine/align.h"
#include "ops/aten/engine/lists.h"
#include "ops/aten/engine/run_aligned.h"
#include "ops/aten/helpers/along.h"
#include "ops/aten/helpers/broadcast.h"
#include "ops/aten/helpers/reducers.h"
#include "ops/aten/lists/rules.h"
#include "ops/jagged/reduce.h"

#include <ATen/WrapDimUtilsMulti.h>

namespace jagged {
namespace {

using reducers::End;
using reducers::Nan;
using reducers::Reducer;

bool contains(at::IntArrayRef dims, int64_t dim) {
  return std::ranges::find(dims, dim) != dims.end();
}

Tensor with_dims_kept(Tensor result, at::IntArrayRef sorted_dims) {
  for (const int64_t dim : sorted_dims) {
    result = result.unsqueeze(dim);
  }
  return result;
}

// All the sequences together are just their values.
Results across_batch(Call& call, const Jagged& x, at::IntArrayRef dims, bool keepdim) {
  if (!dims.empty()) {
    std::vector<int64_t> shifted;
    std::ranges::transform(dims.slice(1), std::back_inserter(shifted),
                           [](int64_t d) { return d - 1; });
    call["dim"] = shifted;
  }
  return call.on(x.values).map([&](const Tensor& result) {
    return keepdim ? result.unsqueeze(result.dim() - x.values.dim()) : result;
  });
}

// Sides that are reduced together are one, and the others among them regular dims of size 1.
Jagged with_sides_merged(const Jagged& given, at::IntArrayRef dims) {
  Dims order = given.structure.stored_order();
  if (dims.size() == order.size()) {
    return {given.values, given.structure.with(given.structure.raggedness)};
  }
  std::ranges::stable_partition(order, [&](int64_t d) { return !contains(dims, d); });
  const Jagged x = given.in_order(order);
  Axes axes = x.structure.axes();
  const size_t kept = order.size() - dims.size();
  const Sides& sides = x.structure.box->sides();
  axes.resize(kept + 1);
  axes.back().lengths = Box::of({sides.begin() + kept, sides.end()})->cells();
  return {x.values, Structure::of(axes, {}, x.raggedness().row_count())};
}

// Regular dims that are reduced with a ragged one become more rows of each segment.
Results within_sequences(Call& call, Reducer* reducer, const Jagged& given, at::IntArrayRef dims,
                         bool keepdim) {
  Dims ragged;
  std::ranges::copy_if(dims, std::back_inserter(ragged),
                       [&](int64_t d) { return given.structure.is_ragged(d); });
  const Jagged x = ragged.size() > 1 ? with_sides_merged(given, ragged) : given;
  const int64_t dim = ragged.size() > 1 ? x.structure.last_dim() : ragged[0];
  const Along along(x, dim);
  if (dims.size() == 1) {
    return reducer(call, along.rows(), along.segments()).map([&](const Tensor& result) {
      return along.wrap_reduced(result, keepdim);
    });
  }
  Dims from, to, others;
  for (int64_t d = 1, place = 1; d < x.rank(); ++d) {
    if (!x.structure.is_ragged(d) && contains(dims, d)) {
      from.push_back(place);
      to.push_back(std::ssize(from));
      others.push_back(d);
    }
    place += x.structure.is_ragged(d) ? 0 : 1;
  }
  const Tensor rows = along.rows().movedim(from, to);
  const RaggednessPtr segments =
      along.segments().scaled(product(rows.sym_sizes().slice(1, from.size())));
  return reducer(call, rows.flatten(0, std::ssize(from)), *segments).map([&](const Tensor& result) {
    const Tensor kept = along.wrap_reduced(with_dims_kept(result, from), true);
    return keepdim ? kept : kept.squeeze(dims);
  });
}

// A tensor with a hidden batch dim is one tensor for each sequence, so each has its own result.
Results whole_of_each(Call& call, Reducer* reducer, const Tensor& self, bool keepdim) {
  const Tensor flat = batch_first(self.flatten());
  const Jagged x = make_ragged(call.name(), flat, 1, flat.sym_size(0));
  Results results = reducer(call, x.values, x.raggedness());
  results.resize(call.schema().returns().size());
  return std::move(results).map([&](const Tensor& each) {
    return with_batch_at(as_column(each, keepdim ? self.dim() + 1 : 1), BatchPosition::hidden());
  });
}

Results reduce_with(Call& call, Reducer* reducer) {
  const Tensor self = call.tensor();
  TORCH_CHECK_NOT_IMPLEMENTED(is_jagged(self), call.name(), ": only the input may be jagged");
  Dims dims = call.dims(self.dim());
  at::dim_list_to_bitset(dims, self.dim());
  std::ranges::sort(dims);
  const bool keepdim = call.get<bool>("keepdim").value_or(false);
  if (has_hidden_batch(self)) {
    return whole_of_each(call, reducer, self, keepdim);
  }
  const Jagged x = unwrap(self);
  const auto ragged =
      std::ranges::count_if(dims, [&](int64_t d) { return x.structure.is_ragged(d); });
  if (dims.empty() || (dims[0] == 0 && ragged == std::ssize(x.structure.stored_order()))) {
    return across_batch(call, x, dims, keepdim);
  }
  if (dims[0] == 0) {
    const Dims all = x.structure.stored_order();
    const int64_t dim = *std::ranges::find_if(all, [&](int64_t d) { return !contains(dims, d); });
    const SymInt length = x.structure.along(dim)->longest();
    x.structure.along(dim)->require_length(call.name(), length,
                                           "the batch is reduced and a ragged dim is kept");
    return call.on(make_regular(x, dim, length));
  }
  return ragged == 0 ? on_regular_dims(call, x, dims)
                     : within_sequences(call, reducer, x, dims, keepdim);
}

template <auto kReducer, auto... kOptions>
Results reduce(Call& call) {
  return reduce_with(call, [](Call& same, const Tensor& rows, const Raggedness& segments) {
    return kReducer(same, rows, segments, kOptions...);
  });
}

// A reduction that picks an element, and so needs one.
template <auto kReducer, auto... kOptions>
Results pick(Call& call) {
  if (const Tensor x = call.tensor(); is_jagged(x) && structure_of(x).box) {
    for (const int64_t dim : call.dims(x.dim())) {
      if (structure_of(x).is_ragged(dim)) {
        structure_of(x).along(dim)->require_at_least(call.name(), 1, Fault::Index);
      }
    }
  }
  return reduce<kReducer, kOptions...>(call);
}

// Large matrices get a call each, which costs less than to transpose them all.
Tensor positions_in_pairs(const Tensor& pairs, int64_t dim, End end) {
  constexpr int64_t kLarge = int64_t{1} << 16;
  const Structure& structure = structure_of(pairs);
  if (dim != structure.dim || !pairs.is_cpu() || pairs.numel() < kLarge * pairs.size(0) ||
      structure.along(dim)->facts().shortest == 0) {
    return end == End::Largest ? pairs.argmax(dim) : pairs.argmin(dim);
  }
  std::vector<Tensor> each;
  for (const Tensor& matrix : pairs.unbind()) {
    const Tensor rows = move_dim(matrix, dim - 1, 0);
    const Tensor whole = at::tensor({int64_t{0}, rows.size(0)});
    each.push_back(
        (end == End::Largest ? prim::argmax : prim::argmin)(rows, whole, std::nullopt)[0]);
  }
  return wrap({at::cat(each), {structure.box->side(1)}});
}

// max and min with a dim. In a large matrix of pairs, the values are read where they lie, so that
// neither they nor their gradient need transposing.
template <End kEnd>
Results extreme(Call& call) {
  constexpr int64_t kLarge = int64_t{1} << 20;
  const Tensor self = call.tensor();
  if (call.find("dim") == nullptr || !is_jagged(self) || self.dim() != 3 ||
      !self.is_floating_point() || !position_of(self).is_first() || !structure_of(self).box ||
      call.dim(3) == 0 || is_wrapper(impl_of(self).values()) || is_opaque(impl_of(self).values()) ||
      self.numel() < kLarge) {
    return pick<reducers::extreme_with_index, kEnd>(call);
  }
  const int64_t dim = call.dim(3);
  const Tensor positions = positions_in_pairs(self.detach(), dim, kEnd);
  const Jagged x = unwrap(self), own = unwrap(positions);
  const Raggedness& lines = own.raggedness();
  const Tensor widths = lines.spread(x.structure.box->side(1)->lengths());
  const Tensor places = lines.spread(x.raggedness().starts()) +
                        (dim == x.dim() ? own.values * widths + lines.positions()
                                        : lines.positions() * widths + own.values);
  const SymInt& count = lines.row_count();
  const Tensor values =
      prim::take_ranges(x.cells(), places, iota(count + 1, self.device()), count, false);
  return Results(wrap({values, own.structure}), positions).map([&](const Tensor& result) {
    return call["keepdim"].toBool() ? result.unsqueeze(dim) : result;
  });
}

// For any and all, an empty list of dims means none, not all.
template <End kEnd>
Results truth(Call& call) {
  const bool none =
      call.find("dim") != nullptr && call["dim"].isList() && call["dim"].toListRef().empty();
  return none ? on_values(call) : reduce<reducers::truth, kEnd>(call);
}

constexpr Facts kReduction{.handling = Handling::Aligned,
                           .dims = "dim",
                           .drops_dims = true,
                           .weights = "q",
                           .on_lists = lists::reduce};

// Several quantiles go in a new first dim.
template <Nan kNan>
Results quantile(Call& call) {
  const Tensor q = call["q"].isTensor() ? call.tensor("q") : Tensor();
  if (!q.defined() || q.dim() == 0 || (call["dim"].isNone() && !has_hidden_batch(call.tensor()))) {
    return (has_lists(call) ? run_on_lists : run_aligned)(call, kReduction,
                                                          pick<reducers::quantile, kNan>);
  }
  std::vector<Tensor> results;
  for (const Tensor& one : q.unbind()) {
    call["q"] = one;
    results.push_back(call.run().tensor());
  }
  return at::stack(results);
}

// x.norm() comes here, where the dense op of this name would warn that it is deprecated.
Results frobenius_norm(Call& call) {
  return at::linalg_vector_norm(call.tensor(), 2, call["dim"].toDimVector(),
                                call["keepdim"].toBool());
}

Results linalg_norm(Call& call) {
  const Dims dims = call.dims(call.tensor().dim());
  const std::optional<at::Scalar> order =
      call["ord"].isString() ? std::nullopt : call.get<at::Scalar>("ord");
  TORCH_CHECK_NOT_IMPLEMENTED(
      order ? dims.size() == 1 : !call["ord"].isString() || call["ord"].toStringView() == "fro",
      call.name(), ": of the matrix norms, only Frobenius is supported on a jagged tensor");
  return at::linalg_vector_norm(
      call.tensor(), order.value_or(2),
      dims.empty() ? at::OptionalIntArrayRef() : at::OptionalIntArrayRef(dims),
      call["keepdim"].toBool(), call.get<at::ScalarType>("dtype"));
}

// Counts over all the real elements. Inverse indices are shaped like the input.
Results census(Call& call) {
  const Jagged x = unwrap(call.tensor());
  Results results = call.on(x.values);
  if (call.get<bool>("return_inverse").value_or(false)) {
    results[1] = wrap({results.tensor(1), x.structure});
  }
  return results;
}

const RuleTable kRules(
    "Reductions",
    {
        {"sum", reduce<reducers::sum>, "DKD", kReduction},
        {"nansum", reduce<reducers::nansum>, "DKD", kReduction},
        {"prod", reduce<reducers::prod>, "DKD", kReduction},
        {"mean", reduce<reducers::mean>, "DKD", kReduction},
        {"nanmean", reduce<reducers::nanmean>, "DKD", kReduction},
        {"amax max.", pick<reducers::extreme, End::Largest>, "DKD", kReduction},
        {"amin min.", pick<reducers::extreme, End::Smallest>, "DKD", kReduction},
        {"aminmax", pick<reducers::aminmax>, "DKD", kReduction},
        {"argmax", pick<reducers::arg_extreme, End::Largest>, "DKD", kReduction},
        {"argmin", pick<reducers::arg_extreme, End::Smallest>, "DKD", kReduction},
        {"jagged::_filled_amax", reduce<reducers::extreme, End::Largest>, "DKD", kReduction},
        {"jagged::_filled_amin", reduce<reducers::extreme, End::Smallest>, "DKD", kReduction},
        {"jagged::_filled_argmax", reduce<reducers::arg_extreme, End::Largest>, "DKD", kReduction},
        {"jagged::_filled_argmin", reduce<reducers::arg_extreme, End::Smallest>, "DKD", kReduction},
        {"max", extreme<End::Largest>, "DKD", kReduction},
        {"min", extreme<End::Smallest>, "DKD", kReduction},
        {"any _is_any_true", truth<End::Largest>, "DKD", kReduction},
        {"all _is_all_true", truth<End::Smallest>, "DKD", kReduction},
        {"count_nonzero", reduce<reducers::count_nonzero>, "DKD", kReduction},
        {"var var_mean", reduce<reducers::moments, false>, "DKD", kReduction},
        {"std std_mean", reduce<reducers::moments, true>, "DKD", kReduction},
        {"norm linalg_vector_norm", reduce<reducers::norm>, "DKD", kReduction},
        {"frobenius_norm", frobenius_norm, "DKD", kComposite},
        {"linalg_norm linalg_matrix_norm.str_ord", linalg_norm, "DKD", kComposite},
        {"logsumexp special_logsumexp", reduce<reducers::logsumexp>, "DKD", kReduction},
        {"median kthvalue", pick<reducers::order_statistic, Nan::Counts>, "DKD", kReduction},
        {"nanmedian", pick<reducers::order_statistic, Nan::IsSkipped>, "DKD", kReduction},
        {"quantile", quantile<Nan::Counts>, "DKD", kComposite},
        {"nanquantile", quantile<Nan::IsSkipped>, "DKD", kComposite},
        {"_unique2 histc", census, "D",
         kAcrossBatch.with([](Call& call, RuleFunction usual) { return usual(call); })},
        {"mode hash_tensor", reduce<reducers::loop>, "DLD", kReduction},
    });

// The dense op, or the fill if it would have no element to pick.
template <class Dim, Tensor (*kOp)(const Tensor&, Dim, bool)>
Tensor filled(const Tensor& x, Dim dim, bool keepdim, const at::Scalar& fill) {
  if (!known_equal(x.sym_numel(), 0)) {
    return kOp(x, dim, keepdim);
  }
  if constexpr (std::is_same_v<Dim, at::IntArrayRef>) {
    const Tensor empty = x.sum(dim, keepdim, x.scalar_type());
    return empty.masked_fill(at::ones_like(empty, at::kBool), fill);
  } else {
    return at::full_like(dim ? x.sum(*dim, keepdim) : x.sum(at::IntArrayRef(), keepdim), fill,
                         at::kLong);
  }
}

} // namespace

TORCH_LIBRARY_FRAGMENT(jagged, m) {
  using Dim = std::optional<int64_t>;
  m.def("_filled_amax(Tensor self, int[] dim, bool keepdim, Scalar fill) -> Tensor",
        filled<at::IntArrayRef, at::amax>, {at::Tag::pt2_compliant_tag});
  m.def("_filled_amin(Tensor self, int[] dim, bool keepdim, Scalar fill) -> Tensor",
        filled<at::IntArrayRef, at::amin>, {at::Tag::pt2_compliant_tag});
  m.def("_filled_argmax(Tensor self, int? dim, bool keepdim, Scalar fill) -> Tensor",
        filled<Dim, at::argmax>, {at::Tag::pt2_compliant_tag});
  m.def("_filled_argmin(Tensor self, int? dim, bool keepdim, Scalar fill) -> Tensor",
        filled<Dim, at::argmin>, {at::Tag::pt2_compliant_tag});
}

} // namespace jagged
