// select, slice, narrow, split, unfold and unbind.
#include "core/layout/required_ops.h"
#include "core/tracing/untraced_op.h"
#include "ops/aten/engine/write.h"
#include "ops/aten/helpers/along.h"
#include "ops/aten/helpers/broadcast.h"
#include "ops/aten/helpers/select_sequences.h"
#include "ops/aten/lists/rules.h"
#include "ops/jagged/padded.h"

namespace jagged {
namespace {

using Bound = std::optional<SymInt>;

Results regular_view(Call& call, const Tensor& self, int64_t dim) {
  const ReplayViews replay;
  const Jagged x = unwrap_view(self);
  call["dim"] = dim - 1;
  return call.on(x.values).map([&](const Tensor& values) {
    return view_of(
        self,
        {values, values.dim() == x.values.dim() ? x.structure : x.structure.after_remove({dim})});
  });
}

// From the end if negative, and then within the sequence.
Tensor clamped(const SymInt& bound, const Tensor& lengths) {
  if (is_ragged(bound)) {
    const Tensor each =
        (lengths.is_cpu() ? to_check(values_of(bound)) : values_of(bound)).to(lengths.device());
    return at::where(each < 0, each + lengths, each).clamp_min(0).minimum(lengths);
  }
  return bound < 0 ? (lengths + at::Scalar(bound)).clamp_min(0)
                   : lengths.clamp_max(at::Scalar(bound));
}

// counts[i] rows of each sequence, `step` apart, from row firsts[i] on.
Tensor copy_rows(const Tensor& x, int64_t dim, const Tensor& firsts, const Tensor& counts,
                 const SymInt& step) {
  const Along from(x, dim);
  const Along to = from.resized(Raggedness::from_lengths(counts));
  const Tensor starts = from.segments().starts() + from.per_segment(firsts);
  if (known_equal(step, 1)) {
    return to.wrap(
        prim::take_ranges(from.rows(), starts, to.offsets(), to.segments().row_count(), true));
  }
  return to.wrap(from.rows().index_select(
      0, to.segments().spread(starts) + to.segments().positions() * at::Scalar(step)));
}

Selector range_selector(int64_t dim, const Tensor& firsts, const Tensor& counts,
                        const SymInt& step = 1) {
  return [=](const Tensor& x) { return copy_rows(x, dim, firsts, counts, step); };
}

Tensor ragged_range(const Tensor& x, int64_t dim, const Tensor& firsts, const Tensor& counts,
                    const SymInt& step = 1) {
  if (known_equal(step, 1) && !structure_of(x).box) {
    const Jagged all = unwrap_view(x);
    const Tensor starts = derived(all.offsets(), firsts, [](const Tensor& own, const Tensor& more) {
      return own + at::cat({more, more.new_zeros({1})});
    });
    return view_of(
        x, {all.values, all.structure.with(Raggedness::with_holes(
                                               starts, counts, all.raggedness().row_count(), true)
                                               ->in_groups(all.raggedness().groups()))});
  }
  const Selector select = range_selector(dim, firsts, counts, step);
  return in_place_of_view(select(x), x, select);
}

const Tensor& lengths_along(const Tensor& x, int64_t dim) {
  return structure_of(x).along(dim)->lengths();
}

SymInt step_of(Call& call) {
  SymInt step = call["step"].toSymInt();
  TORCH_CHECK(step > 0, "slice: the step must be positive, but got ", step);
  return step;
}

Tensor counts_between(const Tensor& firsts, const Tensor& ends, const SymInt& step) {
  const Tensor spans = (ends - firsts).clamp_min(0);
  return known_equal(step, 1) ? spans : (spans - 1).div(at::Scalar(step), "floor") + 1;
}

Results slice_ragged(Call& call, const Tensor& x, int64_t dim) {
  const SymInt start = call.get<SymInt>("start").value_or(0);
  const Bound end = call.get<SymInt>("end");
  const SymInt step = step_of(call);
  const RaggednessPtr& own = structure_of(x).along(dim);
  const bool to_end =
      !end || (is_ragged(*end) ? TORCH_STATICALLY_KNOWN_TRUE(end->sym_eq(x.sym_size(dim)))
                               : known_equal(*end, std::numeric_limits<int64_t>::max()));
  if (to_end && !is_ragged(start) && known_equal(start, 0) && known_equal(step, 1)) {
    return x.alias();
  }
  const Tensor firsts =
      derived(own->lengths(), [&](const Tensor& each) { return clamped(start, each); });
  const Tensor counts =
      derived(own->lengths(), firsts, [&](const Tensor& lengths, const Tensor& begins) {
        return counts_between(begins, to_end ? lengths : clamped(*end, lengths), step);
      });
  return ragged_range(x, dim, firsts, counts, step);
}

// The positions that a slice with ragged bounds takes of a dim of this size, with a hidden batch
// dim.
Tensor sliced_positions(SymInt size, Bound start, Bound end, SymInt step) {
  const SymShape bounds{start.value_or(0), end.value_or(size)};
  TORCH_CHECK(!is_ragged(step) && step > 0 && any_ragged(bounds),
              "slice: expected a ragged bound and a positive step, but got ",
              SymIntArrayRef(bounds), " and ", step);
  const Tensor model = values_of(*std::ranges::find_if(bounds, is_ragged));
  const Tensor lengths = values_or_number(size, model);
  const Tensor firsts = clamped(bounds[0], lengths);
  const RaggednessPtr taken = Raggedness::from_lengths(derived(lengths, [&](const Tensor& each) {
    const Tensor begins = each.is_same(lengths) ? firsts : clamped(bounds[0], each);
    return counts_between(begins, clamped(bounds[1], each), step);
  }));
  return wrap({taken->positions() * at::Scalar(step) + taken->spread(firsts),
               {.raggedness = taken->in_groups(groups_of(bounds[is_ragged(bounds[0]) ? 0 : 1])),
                .batch = BatchPosition::hidden()}});
}

// A ragged bound makes a regular dim ragged.
Results slice_regular(Call& call, const Tensor& x, int64_t dim) {
  if (!is_ragged(call.get<SymInt>("start").value_or(0)) &&
      !is_ragged(call.get<SymInt>("end").value_or(0))) {
    return regular_view(call, x, dim);
  }
  const Selector select = [call, dim, name = call.name()](const Tensor& whole) mutable {
    const Tensor ragged = wrap(make_ragged(name, whole, dim, whole.sym_size(0)));
    return slice_ragged(call, ragged, dim).tensor().clone();
  };
  return in_place_of_view(select(x), x, select);
}

Results slice_batch(Call& call, const Tensor& x, int64_t) {
  for (const char* name : {"start", "end"}) {
    const SymInt bound = call.get<SymInt>(name).value_or(0);
    TORCH_CHECK_INDEX(
        !is_ragged(bound),
        "slice: a position in the batch dim must be one number, but got the ragged size ", bound);
  }
  const SymInt batch = x.sym_size(0);
  const auto within = [&](const SymInt& bound) {
    return known_equal(bound, std::numeric_limits<int64_t>::max()) ? batch
           : bound < 0                                             ? (bound + batch).max(0)
           : known_equal(bound, 0)                                 ? bound
                                                                   : bound.min(batch);
  };
  const SymInt begin = within(call.get<SymInt>("start").value_or(0));
  const SymInt stop = within(call.get<SymInt>("end").value_or(batch));
  const SymInt end = stop < begin ? begin : stop;
  const SymInt step = step_of(call);
  if (known_equal(step, 1)) {
    return slice_sequences(x, begin, end);
  }
  const Tensor index = iota(batch, x.device()).slice_symint(0, begin, end, step);
  const Selector select = [index](const Tensor& other) { return take_sequences(other, index); };
  return in_place_of_view(select(x), x, select);
}

Results narrow_ragged(Call& call, const Tensor& x, int64_t dim) {
  const Tensor& lengths = lengths_along(x, dim);
  const Tensor start = values_or_number(call["start"].toSymInt(), lengths);
  const Tensor counts = values_or_number(call["length"].toSymInt(), lengths);
  const Tensor firsts = derived(start, lengths, [](const Tensor& each, const Tensor& length) {
    return at::where(each < 0, each + length, each);
  });
  const Tensor room = derived(lengths, firsts, [](const Tensor& a, const Tensor& b) {
    return (a - b).masked_fill_(b < 0, -1);
  });
  const Tensor least =
      derived(counts, room, [](const Tensor& a, const Tensor& b) { return a.minimum(b - a); });
  require(to_check(least) >= 0,
          "narrow: the range must lie within every sequence, but it starts at {0} with length {1}, "
          "and sequence {} has length {2}",
          {to_check(start), to_check(counts), to_check(lengths)});
  return ragged_range(x, dim, firsts,
                      derived(counts, [](const Tensor& each) { return each.clone(); }));
}

Results narrow_batch(Call& call, const Tensor& x, int64_t) {
  const SymInt start = call["start"].toSymInt();
  const SymInt length = call["length"].toSymInt();
  const SymInt begin = start < 0 ? start + x.sym_size(0) : start;
  TORCH_CHECK(begin >= 0 && length >= 0 && length <= x.sym_size(0) - begin,
              "narrow: the range must lie within the batch of ", x.sym_size(0),
              ", but it starts at ", start, " with length ", length);
  return slice_sequences(x, begin, begin + length);
}

Results narrow_from_tensor(Call& call) {
  const Tensor start = call.tensor("start");
  TORCH_CHECK(
      start.dim() == 0 && !is_jagged(start) && at::isIntegralType(start.scalar_type(), false),
      "narrow: the start must be one integer, but got ", start.dtype(), " of shape ",
      start.sym_sizes(), ". torch.nested.narrow takes a start for each sequence");
  return call.tensor().narrow_symint(call["dim"].toInt(), start.item().toSymInt(),
                                     call["length"].toSymInt());
}

// One row of each segment.
Tensor rows_at(const Along& along, const SymInt& index) {
  if (!is_ragged(index)) {
    along.require_at_least("select", index < 0 ? -index : index + 1);
    // The primitive reads its offsets, and those of a box's lines have no copy on the host.
    if (!along.structure().box) {
      return prim::select(along.rows(), along.offsets(), index);
    }
  }
  const Tensor& lengths = along.lengths()->lengths();
  const Tensor positions = checked_index(
      "select", "a sequence", values_or_number(index, lengths).to(lengths.device()), lengths, true);
  return along.rows().index_select(0, along.segments().starts() + along.per_segment(positions));
}

Results select_ragged(Call& call, const Tensor& x, int64_t dim) {
  const Along along(x, dim);
  const SymInt index = call["index"].toSymInt();
  const Tensor result = along.wrap_reduced(rows_at(along, index), false);
  return is_jagged(result) ? in_place_of_view(result, x,
                                              [dim, index](const Tensor& other) {
                                                return other.select_symint(dim, index);
                                              })
                           : result;
}

bool put_position(Call& call, const Tensor& x, const Tensor& value) {
  const std::optional<int64_t> index = call["index"].toSymInt().maybe_as_int();
  return index && assign_position(x, call.dim(x.dim()), *index, value);
}

Results select_batch(Call& call, const Tensor& x, int64_t) {
  return sequence_at(x, call["index"].toSymInt());
}

// Splits a stand-in for the batch, so that the op itself checks its arguments and sizes the pieces.
Results split_batch(Call& call, const Tensor& x, int64_t) {
  call["dim"] = 0;
  SymInt begin = 0;
  return call.on(structure_of(x).first().lengths->lengths()).map([&](const Tensor& piece) {
    const SymInt first = std::exchange(begin, begin + piece.sym_size(0));
    return slice_sequences(x, first, begin);
  });
}

// Several ranges of each sequence, as one copy. Backward then makes one gradient, not one a piece.
std::vector<Tensor> copy_pieces(const Tensor& x, int64_t dim, at::TensorList firsts,
                                at::TensorList counts) {
  const Along from(x, dim);
  std::vector<Along> pieces;
  std::vector<Tensor> starts, lengths;
  std::vector<SymInt> row_counts;
  for (size_t i = 0; i < firsts.size(); ++i) {
    const Along& to = pieces.emplace_back(from.resized(Raggedness::from_lengths(counts[i])));
    starts.push_back(from.segments().starts() + from.per_segment(firsts[i]));
    lengths.push_back(to.segments().lengths());
    row_counts.push_back(to.segments().row_count());
  }
  std::vector<Tensor> rows =
      prim::take_ranges(from.rows(), at::cat(starts), offsets_of(at::cat(lengths)),
                        from.segments().row_count(), false)
          .unsafe_split_with_sizes_symint(row_counts);
  for (size_t i = 0; i < rows.size(); ++i) {
    rows[i] = pieces[i].wrap(rows[i]);
  }
  return rows;
}

// A sequence that runs out early is empty in the remaining pieces. A number is the size of a piece
// or, if `kCountsPieces`, how many there are.
template <bool kCountsPieces>
Results split_ragged(Call& call, const Tensor& x, int64_t dim) {
  const Raggedness& own = *structure_of(x).along(dim);
  const Tensor& lengths = own.lengths();
  std::vector<Tensor> sizes;
  if (call[1].isList()) {
    Tensor total = at::zeros_like(lengths);
    for (const SymInt& size : call[1].toSymIntVector()) {
      total = total + sizes.emplace_back(values_or_number(size, lengths));
      require(sizes.back() >= 0, "split: sizes must not be negative, but got {0}", {sizes.back()});
    }
    require(total == lengths,
            "split: the sizes must add up to each length, but they make {0} and sequence {} has "
            "length {1}",
            {total, lengths});
  } else {
    const SymInt given = call[1].toSymInt();
    TORCH_CHECK(given > 0, call.name(), ": expected a number above 0, but got ", given);
    const Tensor size =
        kCountsPieces
            ? (lengths + at::Scalar(given - 1)).div(at::Scalar(given), "floor").clamp_min(1)
            : values_or_number(given, lengths).clamp_min(1);
    const Tensor needed = (lengths + size - 1).div(size, "floor");
    const SymInt count = own.opaque() && kCountsPieces
                             ? given
                             : read_count(at::constant_pad_nd(needed, {0, 1}, 1).max());
    sizes.assign(count.guard_int(__FILE__, __LINE__), size);
  }
  std::vector<Tensor> firsts, counts;
  Tensor reached = at::zeros_like(lengths);
  for (const Tensor& size : sizes) {
    firsts.push_back(reached);
    reached = reached + counts.emplace_back(size.minimum(lengths - reached));
  }
  constexpr size_t kFewPieces = 4;
  const bool at_once = sizes.size() > kFewPieces && records_gradient(x);
  std::vector<Tensor> pieces =
      at_once ? copy_pieces(x, dim, firsts, counts) : std::vector<Tensor>(sizes.size());
  for (size_t i = 0; i < pieces.size(); ++i) {
    pieces[i] = at_once ? in_place_of_view(pieces[i], x, range_selector(dim, firsts[i], counts[i]))
                        : ragged_range(x, dim, firsts[i], counts[i]);
  }
  return pieces;
}

// Piece i runs from one bound to the next. Equal sections have bounds that depend on the length.
Results tensor_split_ragged(Call& call, const Tensor& x, int64_t dim) {
  std::vector<Tensor> pieces;
  if (call[1].isList()) {
    Bound start;
    for (const SymInt& end : call[1].toSymIntVector()) {
      pieces.push_back(x.slice_symint(dim, std::exchange(start, end), end));
    }
    pieces.push_back(x.slice_symint(dim, start));
    return pieces;
  }
  const int64_t count = call[1].toSymInt().guard_int(__FILE__, __LINE__);
  TORCH_CHECK(count > 0, call.name(), ": expected a number above 0, but got ", count);
  const Tensor& lengths = lengths_along(x, dim);
  for (int64_t i = 0; i < count; ++i) { // the remainder goes to the first pieces, a row to each
    const Tensor firsts = derived(lengths, [&](const Tensor& each) {
      return each.div(count, "floor") * i + each.remainder(count).clamp_max(i);
    });
    const Tensor counts = derived(
        lengths, [&](const Tensor& each) { return (each + (count - 1 - i)).div(count, "floor"); });
    pieces.push_back(ragged_range(x, dim, firsts, counts));
  }
  return pieces;
}

Results tensor_split_batch(Call& call, const Tensor& x, int64_t dim) {
  return call[1].isList() ? tensor_split_ragged(call, x, dim) : split_batch(call, x, dim);
}

// hsplit and its kin.
template <int64_t kDim, int64_t kLeastRank>
Results split_along(Call& call) {
  const Tensor x = call.tensor();
  TORCH_CHECK(x.dim() >= kLeastRank, call.name(), ": expected at least ", kLeastRank,
              " dims, but got shape ", x.sym_sizes());
  const int64_t dim = std::min(kDim, x.dim() - 1);
  if (call[1].isList()) {
    return x.tensor_split_symint(call[1].toSymIntVector(), dim);
  }
  const int64_t count = call[1].toInt();
  TORCH_CHECK(count > 0, call.name(), ": expected a number above 0, but got ", count);
  const SymInt size = x.sym_size(dim);
  const Tensor sizes =
      is_ragged(size) ? values_of(size) : at::full({1}, at::Scalar(size), at::kLong);
  require(
      sizes.remainder(count) == 0,
      c10::str(call.name(), ": ", count, " must divide the size, but that is {0} in sequence {}"),
      {sizes});
  return x.tensor_split(count, dim);
}

Results unfold(Call& call) {
  const Tensor x = call.tensor();
  const int64_t dim = call.dim(x.dim(), "dimension");
  if (dim == 0) {
    refuse_dim(call, "batch dim");
  }
  if (!structure_of(x).is_ragged(dim)) {
    const ReplayViews replay;
    call["dimension"] = dim - 1;
    const Tensor view = view_of(x, {call.on(unwrap_view(x).values).tensor(), structure_of(x)});
    // For a write through unfold, torch's compiler zeroes what lies between the windows.
    return structure_of(x).raggedness->opaque() ? read_only(view, "a traced unfold") : view;
  }
  const int64_t size = call["size"].toInt();
  const int64_t step = call["step"].toInt();
  TORCH_CHECK(size >= 0 && step > 0,
              "unfold: the step must be positive and the size not negative, but got ", step,
              " and ", size);
  const Selector select = [=](const Tensor& whole) {
    const Along from(whole, dim);
    from.lengths()->require_at_least("unfold", size);
    const Along to = from.resized(
        Raggedness::from_lengths(derived(from.lengths()->lengths(), [&](const Tensor& each) {
          return (each - size).div(step, "floor") + 1;
        })));
    const Tensor firsts =
        to.segments().spread(from.segments().starts()) + to.segments().positions() * step;
    const Tensor index = firsts.unsqueeze(1) + iota(size, whole.device());
    return to.wrap(from.rows()
                       .index_select(0, index.flatten())
                       .unflatten_symint(0, index.sym_sizes())
                       .movedim(1, -1));
  };
  return step < size ? read_only(select(x), "unfold with windows that overlap")
                     : in_place_of_view(select(x), x, select);
}

Results unbind_batch(Call&, const Tensor& x, int64_t) {
  return sequences_of(x);
}

Results unbind_ragged(Call&, const Tensor& x, int64_t dim) {
  const Raggedness& own = *structure_of(x).along(dim);
  own.require_length("unbind", own.longest(), "it gives one tensor for each position");
  return make_regular(unwrap(x), dim, own.longest()).unbind(dim);
}

// For gradients made by hand, as torch.nested offers it.
Results select_backward(Call& call) {
  const Tensor gradient = at::zeros_like(call.tensor(1));
  const int64_t dim = call["dim"].toInt();
  const SymInt index = call["index"].toSymInt();
  assign(gradient, [&](const Tensor& x) { return x.select_symint(dim, index); }, call.tensor());
  return gradient;
}

constexpr Facts kSlices = kAlongDim.with(lists::pick);

const RuleTable kRules(
    "Slicing",
    {
        {"select.int",
         by_dim<select_ragged, select_batch, regular_view>,
         "VKV",
         {.handling = Handling::Aligned,
          .dims = "dim",
          .drops_dims = true,
          .on_lists = lists::pick,
          .put = put_position}},
        {"slice.Tensor", by_dim<slice_ragged, slice_batch, slice_regular>, "VVV", kSlices},
        {"narrow.", by_dim<narrow_ragged, narrow_batch, regular_view>, "VVV", kSlices},
        {"narrow.Tensor", narrow_from_tensor, "VVV", kComposite},
        {"split split_with_sizes unsafe_split unsafe_split_with_sizes",
         by_dim<split_ragged<false>, split_batch, regular_view>, "VVV", kSlices},
        {"chunk unsafe_chunk", by_dim<split_ragged<true>, split_batch, regular_view>, "VVV",
         kSlices},
        {"tensor_split.sections tensor_split.indices",
         by_dim<tensor_split_ragged, tensor_split_batch, regular_view>, "VVV", kSlices},
        {"tensor_split.tensor_indices_or_sections", decompose, "VVV", kComposite},
        {"hsplit", split_along<1, 1>, "C", kComposite},
        {"vsplit", split_along<0, 2>, "C", kComposite},
        {"dsplit", split_along<2, 3>, "C", kComposite},
        {"unfold", unfold, "-DV", {.handling = Handling::Aligned, .dims = "dimension"}},
        {"unbind.int", by_dim<unbind_ragged, unbind_batch, regular_view>, "VDV",
         kDropsDim.with(lists::pick)},
        {"_nested_select_backward", select_backward, "C", kComposite},
    });

} // namespace

// For table[:j], which no rule gets to see.
TORCH_LIBRARY_FRAGMENT(jagged, m) {
  define_like_rule(
      m, "_sliced_positions(SymInt size, SymInt? start, SymInt? end, SymInt step) -> Tensor",
      sliced_positions);
}

} // namespace jagged
