#include "ops/aten/engine/flattened.h"

#include "ops/aten/engine/rule.h"

namespace jagged {
namespace {

// They keep the order of the elements.
constexpr std::string_view kReshapes =
    "_unsafe_view flatten ravel reshape reshape_as unflatten view view_as view_copy";

// No dim of their results follows a dim of their operands.
constexpr std::string_view kForgetful =
    "bincount histc histogram unique_consecutive unique_dim _unique2";
// They sum over the last dim of their first matrix, and the dim before the last of their second.
constexpr std::string_view kProducts = "addmm addmv baddbmm bmm linear matmul mm mv";
// Beside the pointwise ops, these keep the dims of an operand that is not their first.
constexpr std::string_view kFollowOthers =
    "cat concat concatenate embedding index index_select stack";

bool is_reshape(const Call& call) {
  return is_listed(call.name(), kReshapes) && call.schema().overload_name() != "dtype";
}

bool divides(const SymInt& part, const SymInt& whole) {
  return !known_equal(part, 0) && known_equal(whole % part, 0);
}

// How often the rows follow one another among all the tensor's elements.
SymInt repeats_in(const Tensor& x, const Flattened& flattened) {
  return product(x.sym_sizes().slice(0, flattened.dim)) * flattened.repeats;
}

bool is_summed_over(Call& call, const Tensor& operand, int64_t dim) {
  const int first = call.find("beta") != nullptr ? 1 : 0;
  const bool is_last = operand.is_same(call.tensor(first)) || call.find("weight") != nullptr;
  return (first == 0 || !operand.is_same(call.tensor())) &&
         dim == std::max<int64_t>(operand.dim() - (is_last ? 1 : 2), 0);
}

// Finds the rows among elements that hold them `repeats` times.
std::optional<Flattened> located(Flattened flattened, const SymInt& repeats, SymIntArrayRef sizes) {
  SymInt before = 1;
  for (int64_t d = 0; d < std::ssize(sizes) && divides(before, repeats); before *= sizes[d++]) {
    if (!divides(before * sizes[d], repeats) ||
        (known_equal(flattened.rows->row_count(), 1) && known_equal(before, repeats))) {
      flattened.dim = d;
      flattened.repeats = repeats / before;
      flattened.is_exact =
          flattened.is_exact && divides(repeats * flattened.rows->row_count(), before * sizes[d]);
      return flattened;
    }
  }
  return std::nullopt;
}

// The sizes that a reshape is given. It is empty for one that only merges dims.
SymShape sizes_of(Call& call) {
  if (call.arguments().size() < 2) {
    return {};
  }
  if (const IValue* parts = call.find("sizes")) {
    const SymIntArrayRef own = call[0].toTensor().sym_sizes();
    const int64_t dim = call.dim(std::ssize(own));
    return concat(concat(own.slice(0, dim), parts->toSymIntVector()), own.slice(dim + 1));
  }
  return call[1].isTensor() ? concat({}, call[1].toTensor().sym_sizes())
         : call[1].isList() ? concat({}, call[1].toSymIntVector())
                            : SymShape();
}

} // namespace

std::optional<Flattened> flattened_from(const Tensor& x, const Tensor& dense) {
  return flattened_from(structure_of(x).cells(), dense);
}

std::optional<Flattened> flattened_from(const RaggednessPtr& rows, const Tensor& dense) {
  if (known_equal(rows->batch(), 1) ||
      (!rows->opaque() && rows->facts().shortest == rows->facts().longest)) {
    return std::nullopt;
  }
  return located({rows}, 1, dense.sym_sizes());
}

std::optional<Flattened> flattened_after(Call& call, const Tensor& operand, const Flattened& before,
                                         const Tensor& result) {
  if (before.dim >= operand.dim() || result.layout() != at::kStrided || result.is_nested()) {
    return std::nullopt;
  }
  if (is_reshape(call)) {
    return located(before, repeats_in(operand, before), result.sym_sizes());
  }
  const bool is_product = is_listed(call.name(), kProducts);
  const bool is_followed = is_product || (call[0].isTensor() && operand.is_same(call.tensor())) ||
                           call.op().hasTag(at::Tag::pointwise) ||
                           is_listed(call.name(), kFollowOthers) || call.name() == "einsum";
  if (!is_followed || is_listed(call.name(), kForgetful) ||
      (is_product && is_summed_over(call, operand, before.dim))) {
    return std::nullopt;
  }
  const auto is_alike = [&](const Tensor& x, int64_t d) {
    return known_equal(x.sym_size(d), operand.sym_size(before.dim)) &&
           (!call.returns_view() || known_equal(x.sym_stride(d), operand.sym_stride(before.dim)));
  };
  const auto dims_alike = [&](const Tensor& x) {
    Dims dims;
    for (int64_t d = 0; d < x.dim(); ++d) {
      dims.append(is_alike(x, d) ? 1 : 0, d);
    }
    return dims;
  };
  if (result.dim() == operand.dim() && is_alike(result, before.dim)) {
    Flattened after = before;
    // The sizes of these results may be like the operand's by chance.
    after.is_exact = before.is_exact && call.name() != "einsum" && !call.name().starts_with("new_");
    return after;
  }
  if (result.dim() == operand.dim() && call.name() != "einsum" &&
      (!call.returns_view() || dims_alike(result).empty())) {
    const bool is_reduced = known_equal(result.sym_size(before.dim), 1) && !call.returns_view();
    return is_reduced
               ? std::nullopt
               : std::optional(Flattened{before.rows, before.dim, before.repeats, false, true});
  }
  if (const IValue* named = call.find("dim");
      named != nullptr && (named->isInt() || named->isIntList()) && result.dim() < operand.dim()) {
    const Dims dropped = call.dims(operand.dim());
    Flattened after = before;
    after.dim -= std::ranges::count_if(dropped, [&](int64_t d) { return d < before.dim; });
    const bool stays = std::ranges::count(dropped, before.dim) == 0 && after.dim < result.dim() &&
                       is_alike(result, after.dim);
    return stays ? std::optional(after) : std::nullopt;
  }
  const Dims dims = dims_alike(result);
  if (dims.empty()) {
    return std::nullopt;
  }
  return Flattened{before.rows, dims[0], before.repeats,
                   before.is_exact && dims.size() == 1 && dims_alike(operand).size() == 1,
                   before.is_partial};
}

std::optional<Tensor> regroup(Call& call, const Flattened& flattened) {
  const SymShape sizes = is_reshape(call) ? sizes_of(call) : SymShape();
  const Tensor x = call.tensor();
  if (any_ragged(sizes) || flattened.dim >= x.dim() ||
      (flattened.is_partial && !divides(flattened.rows->row_count(), x.sym_size(flattened.dim)))) {
    return std::nullopt;
  }
  const auto* inferred =
      std::ranges::find_if(sizes, [](const SymInt& n) { return known_equal(n, -1); });
  const Raggedness& rows = *flattened.rows;
  const SymInt repeats = repeats_in(x, flattened), batch = rows.batch();
  SymInt count = 1;
  for (const auto* size = sizes.begin(); size != inferred; ++size) {
    count *= *size;
    const SymInt groups = divides(repeats, count) ? count / repeats : 1;
    const bool is_batch = known_equal(groups, batch);
    const bool holds_rows =
        divides(repeats * rows.row_count(), count) ||
        known_equal(count, repeats * x.sym_size(flattened.dim) / flattened.repeats);
    // With empty sequences there may be as many rows as sequences, and a -1 then leaves it open.
    if (holds_rows && !(is_batch && inferred != sizes.end())) {
      break;
    }
    if (is_batch && !holds_rows && inferred != sizes.end() && flattened.is_exact &&
        known_equal(repeats, 1)) {
      const ReplayViews replay;
      return wrap_view({x.reshape_symint({rows.row_count(), -1}), {flattened.rows}})
          .reshape_symint(SymIntArrayRef(sizes).slice(size - sizes.begin()))
          .reshape_symint(sizes);
    }
    // As in view(prompts, samples, -1) and view(batch * heads, -1).
    if (is_batch || (inferred != sizes.end() && !known_equal(groups, 1) &&
                     (divides(groups, batch) || divides(batch, groups)))) {
      rows.require_length(
          call.name(), rows.longest(),
          c10::str("sizes ", SymIntArrayRef(sizes), " divide a flattened batch of ", batch,
                   " sequences into equal parts. Give the ragged size, as in "
                   "view(batch, x.size(1), -1), or use torch_jagged.batched. "
                   "Otherwise the parts would mix the sequences"));
      break;
    }
  }
  return std::nullopt;
}

} // namespace jagged
