// flip, roll, pad and diff.
#include "core/layout/required_ops.h"
#include "ops/aten/helpers/along.h"

#include <ATen/WrapDimUtilsMulti.h>
#include "ops/aten/helpers/broadcast.h"
#include "ops/aten/lists/rules.h"

namespace jagged {
namespace {

// Where a position reads from, given the length of its sequence.
using Source = c10::function_ref<Tensor(const Tensor& position, const Tensor& length)>;

// Rebuilds one dim, longer by `growth`, from its own elements.
Tensor remap(const Tensor& x, int64_t dim, const SymInt& growth, Source source) {
  if (!structure_of(x).is_ragged(dim)) {
    const Tensor length = at::full({}, at::Scalar(x.sym_size(dim)),
                                   x.options().layout(at::kStrided).dtype(at::kLong));
    return x.index_select(dim, source(iota(x.sym_size(dim) + growth, x.device()), length));
  }
  const Along from(x, dim);
  const Along to =
      known_equal(growth, 0)
          ? from
          : from.resized(Raggedness::from_lengths(from.lengths()->lengths() + at::Scalar(growth)));
  const Raggedness& rows = to.segments();
  return to.wrap(
      from.rows().index_select(0, source(rows.positions(), rows.spread(from.segments().lengths())) +
                                      rows.spread(from.segments().starts())));
}

Results flip(Call& call) {
  Tensor x = call.tensor();
  const Dims dims = call.dims(x.dim(), "dims");
  at::dim_list_to_bitset(dims, x.dim());
  for (const int64_t dim : dims) {
    x = remap(x, dim, 0,
              [](const Tensor& position, const Tensor& length) { return length - 1 - position; });
  }
  return dims.empty() ? x.clone() : x;
}

Results roll(Call& call) {
  Tensor x = call.tensor();
  const std::vector<SymInt> shifts = call["shifts"].toSymIntVector();
  const Dims dims = call.dims(x.dim(), "dims");
  if (dims.empty() && shifts.size() == 1) {
    return x.flatten(1).roll_symint(shifts, 1).reshape_as(x);
  }
  TORCH_CHECK(!shifts.empty() && shifts.size() == dims.size(),
              "roll: expected a shift for each dim, but got ", shifts.size(), " shifts and ",
              dims.size(), " dims");
  for (size_t i = 0; i < dims.size(); ++i) {
    x = remap(x, dims[i], 0, [&](const Tensor& position, const Tensor& length) {
      return (position - at::Scalar(shifts[i])).remainder(length.clamp_min(1));
    });
  }
  return x;
}

Tensor pad_constant(const Tensor& x, int64_t dim, const SymInt& before, const SymInt& after,
                    const at::Scalar& fill) {
  if (!structure_of(x).is_ragged(dim)) {
    const Jagged given = unwrap(x);
    const SymShape amounts = concat(SymShape(2 * (x.dim() - 1 - dim), SymInt(0)), {before, after});
    return wrap({at::constant_pad_nd_symint(given.values, amounts, fill), given.structure});
  }
  const Along from(x, dim);
  const Along to = from.resized(Raggedness::from_lengths(
      derived(from.lengths()->lengths(),
              [&](const Tensor& each) { return each + at::Scalar(before + after); }),
      from.structure().box ? std::nullopt
                           : std::optional(from.segments().row_count() +
                                           from.segments().batch() * (before + after))));
  return to.wrap(prim::put_ranges(from.rows(), to.segments().starts() + at::Scalar(before),
                                  from.offsets(), to.segments().row_count(), fill, true));
}

// Where a position outside its sequence reads from.
Tensor edge_source(const Tensor& position, const Tensor& length, std::string_view mode) {
  const Tensor last = length - 1;
  return mode == "replicate" ? position.clamp_min(0).minimum(last)
         : mode == "reflect" ? last - (last - position.abs()).abs()
                             : position.remainder(length);
}

Tensor pad_from_edges(const Tensor& x, int64_t dim, const SymInt& before, const SymInt& after,
                      std::string_view mode) {
  const SymInt reach = before.max(after);
  const SymInt needed = mode == "replicate" ? 1 : mode == "reflect" ? reach + 1 : reach;
  if (structure_of(x).is_ragged(dim)) {
    structure_of(x).along(dim)->require_at_least(c10::str("pad in mode ", mode), needed);
  } else {
    TORCH_CHECK(x.sym_size(dim) >= needed, "pad in mode ", mode, ": dim ", dim,
                " must have at least size ", needed, ", but has ", x.sym_size(dim));
  }
  return remap(x, dim, before + after, [&](const Tensor& padded, const Tensor& length) {
    return edge_source(padded - at::Scalar(before), length, mode);
  });
}

// Amounts that differ for each sequence. The dim becomes ragged if it is not.
Tensor pad_by_ragged(const Tensor& x, int64_t dim, const SymInt& before, const SymInt& after,
                     std::string_view mode, const at::Scalar& fill) {
  const Along from(make_ragged("pad", x, dim, x.sym_size(0)), dim);
  const Tensor& lengths = from.lengths()->lengths();
  const Tensor front = values_or_number(before, lengths);
  const Tensor back = values_or_number(after, lengths);
  TORCH_CHECK(expect(front.sym_size(0).sym_eq(x.sym_size(0))) &&
                  expect(back.sym_size(0).sym_eq(x.sym_size(0))),
              "pad: a ragged amount must come from a batch of ", x.sym_size(0),
              " sequences, but got ", front.sym_size(0), " and ", back.sym_size(0));
  const Tensor reach = front.maximum(back).clamp_min(0);
  const Tensor cut = -(front.clamp_max(0) + back.clamp_max(0));
  const Tensor needed = mode == "constant"    ? cut
                        : mode == "replicate" ? cut.clamp_min(1)
                        : mode == "reflect"   ? cut.maximum(reach + 1)
                                              : cut + reach;
  require(
      lengths >= needed,
      c10::str("pad in mode ", mode, ": sequence {} must have at least length {0}, but has {1}"),
      {needed, lengths});
  const Along to = from.resized(Raggedness::from_lengths(lengths + front + back));
  const Raggedness& rows = to.segments();
  const Tensor position = rows.positions() - rows.spread(from.per_segment(front));
  const Tensor length = rows.spread(from.segments().lengths());
  const Tensor starts = rows.spread(from.segments().starts());
  if (mode == "circular") { // around what the negative amounts leave
    const Tensor first = rows.spread(from.per_segment(-front.clamp_max(0)));
    const Tensor left = length - rows.spread(from.per_segment(cut));
    return to.wrap(
        from.rows().index_select(0, starts + first + edge_source(position - first, left, mode)));
  }
  if (mode != "constant") {
    return to.wrap(from.rows().index_select(0, starts + edge_source(position, length, mode)));
  }
  const Tensor filler =
      from.rows().new_full_symint(concat({1}, from.rows().sym_sizes().slice(1)), fill);
  const Tensor index = (starts + position)
                           .masked_fill((position < 0).logical_or(position >= length),
                                        at::Scalar(from.rows().sym_size(0)));
  return to.wrap(at::cat({from.rows(), filler}).index_select(0, index));
}

// A copy without so many elements at the two ends of a dim, or x if that is none.
Tensor trimmed(const Tensor& x, int64_t dim, const SymInt& first, const SymInt& last) {
  if (first + last == 0) {
    return x;
  }
  if (structure_of(x).is_ragged(dim)) {
    structure_of(x).along(dim)->require_at_least("pad by negative amounts", first + last);
  } else {
    TORCH_CHECK(expect(x.sym_size(dim).sym_ge(first + last)), "pad: cannot remove ", first + last,
                " elements from a dim of size ", x.sym_size(dim));
  }
  return x.slice_symint(dim, first, last > 0 ? std::optional(-last) : std::nullopt).clone();
}

Results pad_in_mode(Call& call, const std::string& mode) {
  const Tensor self = call.tensor();
  const std::vector<SymInt> amounts = call[1].toSymIntVector();
  const at::Scalar fill = call.get<at::Scalar>("value").value_or(0);
  TORCH_CHECK(amounts.size() % 2 == 0 && std::ssize(amounts) <= 2 * self.dim(),
              "pad: expected two amounts for each of up to ", self.dim(), " dims, but got ",
              SymIntArrayRef(amounts));
  TORCH_CHECK(mode == "constant" || mode == "replicate" || mode == "reflect" || mode == "circular",
              "pad: the mode must be constant, replicate, reflect or circular, but got ", mode);
  const BatchPosition position = position_of(self);
  const Tensor given = with_batch(self, kFirst);
  Tensor x = given;
  for (int64_t i = 0; i < std::ssize(amounts); i += 2) {
    const int64_t dim = position.stored_dim(self.dim() - 1 - i / 2);
    const SymInt &before = amounts[i], &after = amounts[i + 1];
    if (is_number(before, 0) && is_number(after, 0)) {
      continue;
    }
    if (dim == 0) {
      refuse_dim(call, "batch dim");
    }
    if (is_ragged(before) || is_ragged(after)) {
      TORCH_CHECK_NOT_IMPLEMENTED(!position.is_uniform(),
                                  "pad: a ragged amount needs a tensor with a ragged dim");
      x = pad_by_ragged(x, dim, before, after, mode, fill);
      continue;
    }
    // Circular padding wraps around what the negative amounts leave.
    const bool cuts_first = mode == "circular";
    const SymInt lead = before.max(0), trail = after.max(0);
    x = cuts_first ? trimmed(x, dim, lead - before, trail - after) : x;
    x = mode == "constant" ? pad_constant(x, dim, lead, trail, fill)
                           : pad_from_edges(x, dim, lead, trail, mode);
    x = cuts_first ? x : trimmed(x, dim, lead - before, trail - after);
  }
  return with_batch(x.is_same(given) ? given.clone() : x, position);
}

Results pad(Call& call) {
  return pad_in_mode(call, call.get<std::string>("mode").value_or("constant"));
}

template <bool kReflects>
Results pad_by_edges(Call& call) {
  return pad_in_mode(call, kReflects ? "reflect" : "replicate");
}

Results diff(Call& call) {
  const int64_t dim = call.dim(call.tensor().dim());
  const int64_t order = call["n"].toInt();
  TORCH_CHECK(order >= 0, "diff: the order must not be negative, but got ", order);
  std::vector<Tensor> pieces{call.tensor("prepend"), call.tensor(), call.tensor("append")};
  std::erase_if(pieces, [](const Tensor& piece) { return !piece.defined(); });
  Tensor x = order == 0           ? call.tensor().clone()
             : pieces.size() == 1 ? pieces[0]
                                  : at::cat(pieces, dim);
  for (int64_t i = 0; i < order; ++i) {
    const Tensor later = x.slice(dim, 1);
    const Tensor earlier = x.slice(dim, 0, -1);
    x = x.scalar_type() == at::kBool ? later.logical_xor(earlier) : later - earlier;
  }
  return x;
}

constexpr Facts kAlongDims{.handling = Handling::Aligned, .dims = "dims", .on_lists = lists::pick};
constexpr Facts kPads = kOwn.with([](Call& call, RuleFunction) {
  return lists::on_last(call, std::ssize(call[1].toListRef()) / 2);
});

const RuleTable kRules("Joining and rearranging",
                       {
                           {"flip", flip, "KDD", kAlongDims},
                           {"roll", roll, "KDD", kAlongDims},
                           {"fliplr flipud", decompose, "C", kComposite},
                           {"pad constant_pad_nd", pad, "-KD", kPads},
                           {"reflection_pad1d reflection_pad2d reflection_pad3d",
                            pad_by_edges<true>, "-DD", kPads},
                           {"replication_pad1d replication_pad2d replication_pad3d",
                            pad_by_edges<false>, "-DD", kPads},
                           {"diff", diff, "CKD", kAlongDim},
                       });

} // namespace
} // namespace jagged
