// Picking and joining inner lists. The op runs on their numbers, which then say which lists to
// take.
#include "ops/aten/engine/lists.h"
#include "ops/aten/helpers/broadcast.h"
#include "ops/aten/helpers/select_sequences.h"
#include "ops/aten/lists/rules.h"

namespace jagged::lists {
namespace {

using Indices = c10::List<OptionalTensor>;

// The number of each row of the level, counted from `first`, with size 1 in the other dims.
Tensor numbered(const Axis& level, int64_t rank, const SymInt& first = 0) {
  const Tensor all = iota(level.lengths->row_count(), level.lengths->device()) + at::Scalar(first);
  return wrap(Jagged::from_rows(as_column(all, rank - 1), {level.lengths, level.dim}));
}

// The `rows` that `numbers` name, in its arrangement. `numbers` lacks `dim` if it has fewer dims.
Tensor taken(const Tensor& rows, const Tensor& numbers, int64_t dim) {
  if (numbers.dim() < rows.dim()) {
    return take_sequences(rows, numbers.flatten()).squeeze(dim);
  }
  const Jagged all = make_ragged("indexing", numbers, dim, numbers.sym_size(0));
  return new_batch_as_rows(take_sequences(rows, all.values.flatten()), all.structure.first());
}

bool names_only(Call& call, const Level& level) {
  const Dims dims = call.dims(level.rank(), call.find("dims") != nullptr ? "dims" : "dim");
  return !dims.empty() &&
         std::ranges::all_of(dims, [&](int64_t d) { return d == 0 || d == level.dim(); });
}

// Whether an index or a count may differ only among the sequences and the level's rows.
bool is_for_rows(const Tensor& x, const Level& level) {
  for (int64_t d = 1; x.dim() == level.rank() && d < x.dim(); ++d) {
    if (d != level.dim() && !is_number(x.sym_size(d), 1)) {
      return false;
    }
  }
  return !has_levels(x);
}

// x[i, k, ...], where i and k together name inner lists.
Tensor by_outer_indices(const Tensor& x, const Indices& indices, size_t count) {
  Indices outer, inner;
  for (size_t i = 0; i < indices.size(); ++i) {
    (i < count ? outer : inner).push_back(indices.get(i));
  }
  const Tensor numbers = at::index(numbered(structure_of(x).first(), 2), outer);
  const Tensor rows = rows_as_batch(x, 1).squeeze(1);
  if (std::ranges::any_of(inner.vec(),
                          [](const auto& index) { return index && index->defined(); })) {
    TORCH_CHECK_NOT_IMPLEMENTED(
        !is_jagged(numbers) && outer.get(0).has_value() && outer.get(count - 1).has_value(),
        "indexing: to index both levels of a list of lists, give dense indices for each dim from "
        "the batch on, or index in two steps");
    inner.insert(inner.begin(), numbers);
    return at::index(rows, inner);
  }
  if (numbers.dim() <= 1) {
    return at::index(rows, Indices{numbers});
  }
  TORCH_CHECK_NOT_IMPLEMENTED(numbers.dim() == 2,
                              "indexing: indices that pick inner lists must have 2 dims at most, "
                              "but make shape ",
                              numbers.sym_sizes());
  const Jagged all = make_ragged("indexing", numbers, 1, numbers.sym_size(0));
  return new_batch_as_rows(take_sequences(rows, all.values).unsqueeze(1), all.structure.first());
}

bool is_mask(const Tensor& index) {
  return index.scalar_type() == at::kBool || index.scalar_type() == at::kByte;
}

} // namespace

Results pick(Call& call, RuleFunction usual) {
  const Tensor x = call.tensor();
  const Level level = level_of(call);
  bool fits = has_levels(x) && names_only(call, level);
  for (const IValue& other : std::span(call.arguments()).subspan(1)) {
    fits = fits && (!other.isTensor() || is_for_rows(other.toTensor(), level));
  }
  if (!fits) {
    return as_boxes(call);
  }
  if (call.returns_view() && call.dim(x.dim()) == 0) {
    return usual(call);
  }
  const Tensor rows = rows_as_batch(x, level.dim());
  return as_views(call.on(numbered(level.axis(), x.dim())).map([&](const Tensor& numbers) {
    return taken(rows, numbers, level.dim());
  }),
                  call);
}

Results join(Call& call, RuleFunction) {
  const Level level = level_of(call);
  std::vector<Tensor> rows, numbers;
  SymInt count = 0;
  for (const Tensor& piece : call[0].toTensorVector()) {
    if (piece.dim() == 1 && known_equal(piece.sym_numel(), 0)) {
      continue;
    }
    TORCH_CHECK(piece.dim() == level.rank() && !has_hidden_batch(piece),
                "cat: all pieces must have a batch and ", level.rank(), " dims, but got shape ",
                piece.sym_sizes());
    const bool is_ragged_there = is_jagged(piece) && structure_of(piece).is_ragged(level.dim());
    const Tensor x =
        is_ragged_there
            ? piece
            : wrap(make_ragged("cat", as_box("cat", piece), level.dim(), piece.sym_size(0)));
    const Level own("cat", {level.dim(), structure_of(x).along(level.dim())}, level.rank());
    rows.push_back(own.operand(x));
    numbers.push_back(numbered(own.axis(), level.rank(), count));
    count += own.lengths()->row_count();
  }
  const int64_t dim = call.dim(level.rank());
  const Tensor order = at::cat(numbers, dim);
  return dim == 0 ? new_batch_as_rows(at::cat(rows), structure_of(order).first())
                  : taken(at::cat(rows), order, level.dim());
}

Results index(Call& call, RuleFunction usual) {
  const Tensor x = call.tensor();
  const Indices indices = call["indices"].toOptionalTensorList();
  const auto is_given = [&](size_t i) { return indices.get(i) && indices.get(i)->defined(); };
  size_t first = 0;
  while (first < indices.size() && !is_given(first)) {
    ++first;
  }
  if (first == indices.size()) {
    return x.clone();
  }
  const Tensor leading = *indices.get(first); // NOLINT(bugprone-unchecked-optional-access)
  if (!is_jagged(x)) {                        // a lookup in a table
    bool is_alone = first == 0 && !is_mask(leading);
    for (size_t i = 1; i < indices.size(); ++i) {
      is_alone = is_alone && !is_given(i);
    }
    if (is_alone) {
      const Jagged numbers = unwrap(leading);
      return wrap({at::index(x, Indices{numbers.values}), numbers.structure});
    }
    return as_boxes(call);
  }
  if (!has_levels(x)) {
    return as_boxes(call);
  }
  const Axis level = structure_of(x).first();
  const Tensor rows = rows_as_batch(x, level.dim);
  if (first == 0 && is_mask(leading) && is_jagged(leading) && leading.dim() > 2 && level.dim == 1) {
    Indices inner = indices.copy();
    inner.set(0, Level("indexing", level, leading.dim()).operand(leading).squeeze(1));
    return at::index(rows.squeeze(1), inner);
  }
  if (std::cmp_greater(first, level.dim)) {
    bool are_dense = true;
    call.for_each_tensor([&](const Tensor& t) { are_dense &= t.is_same(x) || !is_jagged(t); });
    return are_dense ? new_batch_as_rows(at::index(rows, indices), level) : as_boxes(call);
  }
  if (first == 0 && indices.size() == 1 && !is_jagged(leading) && leading.dim() == 1) {
    return usual(call);
  }
  const size_t count = first == 0 && is_mask(leading) && leading.dim() == 2 ? 1 : 2;
  return level.dim == 1 ? by_outer_indices(x, indices, std::min(count, indices.size()))
                        : as_boxes(call);
}

// Each innermost list keeps its chosen elements.
Results masked_select(Call& call, RuleFunction) {
  const Level level = level_of(call);
  const Tensor rows = level.operand(call.tensor()).masked_select(level.operand(call.tensor(1)));
  return new_batch_as_rows(rows.unsqueeze(1), {1, level.lengths()});
}

Results nonzero(Call& call, RuleFunction) {
  const Tensor x = call.tensor();
  const Axis level = structure_of(x).first();
  std::vector<Tensor> columns = rows_as_batch(x, level.dim).nonzero().unbind(1);
  columns[level.dim] = level.lengths->positions().index_select(0, columns[0]);
  columns[0] = level.lengths->spread(iota(x.sym_size(0), x.device())).index_select(0, columns[0]);
  const bool is_one = call.schema().returns()[0].type()->kind() == c10::TypeKind::TensorType;
  return is_one ? Results(at::stack(columns, 1)) : Results(columns);
}

} // namespace jagged::lists
