// Indexing by tensors.
#include "ops/aten/engine/align.h"
#include "ops/aten/engine/lists.h"
#include "ops/aten/engine/run_aligned.h"
#include "ops/aten/engine/write.h"
#include "ops/aten/helpers/along.h"
#include "ops/aten/helpers/broadcast.h"
#include "ops/aten/helpers/select_sequences.h"
#include "ops/aten/lists/rules.h"
#include "ops/jagged/chosen.h"

namespace jagged {
namespace {

// One for each dim that is indexed or skipped; undefined for a skipped one.
using Indices = std::vector<Tensor>;

Tensor dense_index(const Tensor& dense, const Indices& indices) {
  c10::List<OptionalTensor> list;
  for (const Tensor& index : indices) {
    list.push_back(index.defined() ? OptionalTensor(index) : std::nullopt);
  }
  return at::index(dense, list);
}

bool is_mask(const Tensor& index) {
  return index.defined() && (index.scalar_type() == at::kBool || index.scalar_type() == at::kByte);
}

// x[mask] lists the chosen elements of all the sequences, as it does for a dense batch.
Tensor select_by_mask(const Tensor& x, const Indices& indices) {
  const Tensor& mask = indices[0];
  TORCH_CHECK_INDEX(is_jagged(x) && mask.dim() <= x.dim() &&
                        (structure_of(mask).raggedness->opaque() ||
                         x.sym_sizes().slice(0, mask.dim()) == mask.sym_sizes()),
                    "a jagged mask must be the first index and have the leading sizes and lengths "
                    "of the tensor, but got shape ",
                    mask.sym_sizes(), " for ", x.sym_sizes());
  const Jagged rows = unwrap(x.flatten(1, mask.dim() - 1));
  Indices inner = indices;
  inner[0] = values_as("indexing", unwrap(mask.flatten(1)), rows.structure);
  return dense_index(rows.values, inner);
}

// Dense masks become one vector of numbers for each of their dims.
Indices without_masks(const Tensor& x, const Indices& given) {
  Indices indices;
  for (const Tensor& index : given) {
    if (!is_mask(index)) {
      indices.push_back(index.defined() && !is_jagged(index) ? index.to(x.device()) : index);
      continue;
    }
    TORCH_CHECK_INDEX(
        !is_jagged(index) && index.dim() > 0 && std::ssize(indices) + index.dim() <= x.dim() &&
            same_sizes(x.sym_sizes().slice(indices.size(), index.dim()), index.sym_sizes()),
        "a mask must have the sizes of the dims that it indexes, but got shape ", index.sym_sizes(),
        " at dim ", indices.size(), " of shape ", x.sym_sizes());
    std::ranges::copy(index.to(x.device()).nonzero().unbind(1), std::back_inserter(indices));
  }
  TORCH_CHECK_INDEX(std::ssize(indices) <= x.dim(), "too many indices for a tensor of shape ",
                    x.sym_sizes(), ": got ", indices.size());
  indices.resize(x.dim());
  return indices;
}

class Indexing {
 public:
  Indexing(Tensor x, const Indices& given) : x_(std::move(x)), indices_(without_masks(x_, given)) {
    std::vector<Tensor> defined;
    for (int64_t d = 0; d < x_.dim(); ++d) {
      if (indices_[d].defined()) {
        dims_.push_back(d);
        defined.push_back(indices_[d]);
        rank_ = std::max(rank_, indices_[d].dim());
      }
    }
    if (std::ranges::any_of(defined, [](const Tensor& index) { return is_jagged(index); })) {
      jagged_.emplace("indexing", defined);
    }
  }

  Tensor run() {
    if (dims_.empty()) {
      return x_.clone();
    }
    const bool in_front = dims_[0] == 0;
    const bool adjacent = dims_.back() - dims_[0] + 1 == std::ssize(dims_);
    TORCH_CHECK_NOT_IMPLEMENTED(
        in_front || (adjacent && !jagged_),
        "indexing: the batch dim of a jagged result must be first, but these indices would put it "
        "later. Index the batch too, or use gather");
    for (const int64_t d : dims_) {
      indices_[d] = jagged_ ? jagged_->values(indices_[d]) : indices_[d];
    }
    if (!is_jagged(x_)) {
      return jagged_->wrap(dense_index(x_, indices_));
    }
    const Structure& structure = structure_of(x_);
    if (std::ranges::none_of(dims_, [&](int64_t d) { return structure.is_ragged(d); })) {
      return in_front ? whole_sequences() : regular_dims();
    }
    TORCH_CHECK_NOT_IMPLEMENTED(
        std::ranges::all_of(structure.stored_order(),
                            [&](int64_t d) { return indices_[d].defined(); }),
        "indexing: with several ragged dims, tensors must index all or none. Use gather");
    if (in_front) {
      return rows();
    }
    indices_[0] = as_column(iota(x_.sym_size(0), x_.device()), rank_ + 1);
    dims_.insert(dims_.begin(), 0);
    Dims from(rank_);
    std::iota(from.begin(), from.end(), 1);
    Dims to(rank_);
    std::iota(to.begin(), to.end(), dims_[1]);
    return rows().movedim(from, to);
  }

 private:
  Tensor regular_dims() {
    const Jagged x = unwrap(x_);
    return wrap({dense_index(x.values, {indices_.begin() + 1, indices_.end()}),
                 x.structure.after_insert(dims_[0], rank_ - std::ssize(dims_))});
  }

  // x[b] or x[b, :, k]
  Tensor whole_sequences() {
    TORCH_CHECK_NOT_IMPLEMENTED(
        !jagged_ && rank_ <= 1,
        "indexing: indices that pick whole sequences must be dense with 1 dim, but got ", rank_,
        " dims");
    if (rank_ == 0 && dims_.size() == 1) {
      return sequence_at(x_, indices_[0].item().toSymInt()).clone();
    }
    std::vector<Tensor> vectors;
    std::ranges::transform(dims_, std::back_inserter(vectors),
                           [&](int64_t d) { return indices_[d]; });
    vectors = at::broadcast_tensors(vectors);
    const Tensor taken = take_sequences(x_, vectors[0]);
    if (dims_.size() == 1) {
      return taken;
    }
    const Jagged x = unwrap(taken);
    Indices inner(x.values.dim());
    inner[0] = iota(x.raggedness().row_count(), x_.device());
    for (size_t i = 1; i < dims_.size(); ++i) {
      inner[dims_[i] < x.dim() ? dims_[i] : dims_[i] - 1] = x.raggedness().spread(vectors[i]);
    }
    return wrap(Jagged::from_rows(dense_index(x.rows(), inner),
                                  x.structure.after_remove(at::IntArrayRef(dims_).slice(1))));
  }

  // The batch and the ragged dim together name a row.
  Tensor rows() {
    const Jagged x = unwrap_view(x_);
    const Tensor sequence =
        checked_index("indexing", "a batch", indices_[0],
                      at::full({}, at::Scalar(x.batch()), x.offsets().options()), true);
    const auto length = [&](int64_t d) {
      return dense_index(x.structure.along(d)->lengths(), {sequence});
    };
    const auto position = [&](int64_t d) {
      return checked_index("indexing", "a sequence", indices_[d], length(d), true);
    };
    Tensor cell = position(x.dim());
    for (const int64_t d : x.structure.minor_dims) {
      cell = cell * length(d) + position(d);
    }
    Indices inner{dense_index(x.offsets(), {sequence}) + cell};
    for (int64_t d = 1; d < x.rank(); ++d) {
      if (!x.structure.is_ragged(d)) {
        inner.push_back(indices_[d]);
      }
    }
    const Tensor result = dense_index(x.cells(), inner);
    return jagged_ ? jagged_->wrap(result) : result;
  }

  Tensor x_;
  Indices indices_;
  Dims dims_;                       // that are indexed
  int64_t rank_ = 0;                // of the indices, broadcast together
  std::optional<Broadcast> jagged_; // if any of them is
};

Indices indices_of(Call& call) {
  Indices indices;
  for (const IValue& index : call["indices"].toListRef()) {
    indices.push_back(index.isNone() ? Tensor() : index.toTensor());
  }
  return indices;
}

std::vector<Tensor> defined_among(const Indices& indices) {
  std::vector<Tensor> defined;
  std::ranges::copy_if(indices, std::back_inserter(defined), &Tensor::defined);
  return defined;
}

// table[i] or table[:, i], where i is jagged and may have its batch dim anywhere.
Tensor look_up(const Tensor& table, const Indices& given) {
  const Indices indices = without_masks(table, given);
  Dims from;
  for (int64_t d = 0; d < table.dim(); ++d) {
    if (indices[d].defined()) {
      from.push_back(d);
    }
  }
  const auto range = [](int64_t first, int64_t count) {
    Dims dims(count);
    std::iota(dims.begin(), dims.end(), first);
    return dims;
  };
  const Indices defined = defined_among(indices);
  const Alignment alignment("indexing", defined);
  Indices aligned;
  std::ranges::transform(defined, std::back_inserter(aligned),
                         [&](const Tensor& index) { return alignment.operand(index); });
  const int64_t count = std::ssize(from);
  const Tensor source = from.back() + 1 == count ? table : table.movedim(from, range(0, count));
  const bool any_jagged =
      std::ranges::any_of(aligned, [](const Tensor& x) { return is_jagged(x); });
  const Tensor result =
      with_batch_at(any_jagged ? Indexing(source, aligned).run() : dense_index(source, aligned),
                    alignment.position());
  // Indices that are next to each other give their dims in their own place.
  if (from[0] == 0 || from.back() - from[0] + 1 != count) {
    return result;
  }
  return as_batch_if_it_fits(
      "indexing", result.movedim(range(0, alignment.rank()), range(from[0], alignment.rank())),
      defined);
}

// A tensor whose batch dim is not first takes one dense vector, as index_select does.
Tensor index_one_dim(const Tensor& x, const Indices& given) {
  const Indices indices = without_masks(x, given);
  const Indices defined = defined_among(indices);
  TORCH_CHECK_NOT_IMPLEMENTED(
      defined.size() == 1 && !is_jagged(defined[0]) && defined[0].dim() == 1,
      "indexing: a tensor whose batch dim is hidden or not first takes one dense vector as its "
      "index, but has shape ",
      x.sym_sizes(), " and got other indices. Put a batch dim in front with movedim or expand");
  const BatchPosition position = has_hidden_batch(x) ? BatchPosition::hidden() : position_of(x);
  Indices inner(
      position.stored_dim(std::ranges::find_if(indices, &Tensor::defined) - indices.begin()));
  inner.push_back(defined[0]);
  const Tensor source = batch_first(x);
  return with_batch_at(
      is_jagged(source) ? Indexing(source, inner).run() : dense_index(source, inner), position);
}

// x[:, i] or x[:, i, k], where the indices are made from ragged sizes. Each sequence has its own.
Tensor index_by_hidden(const Tensor& x, Indices indices) {
  const Indices defined = defined_among(indices);
  const int64_t first = std::ranges::find_if(indices, &Tensor::defined) - indices.begin();
  const int64_t rank = std::ranges::max(defined, {}, &Tensor::dim).dim();
  const auto end = indices.begin() + first + std::ssize(defined);
  const auto fits = [](const Tensor& index) {
    return index.defined() && (!is_jagged(index) || has_hidden_batch(index));
  };
  TORCH_CHECK_NOT_IMPLEMENTED(
      std::all_of(indices.begin() + first, end, fits),
      "indexing: indices into a jagged tensor must be next to each other and "
      "have no batch dim, unless the batch is indexed too");
  const Alignment alignment("indexing", rank, BatchPosition::hidden(), x.sym_size(0));
  for (Tensor& index : indices) {
    index = index.defined() ? alignment.operand(index) : index;
  }
  indices[0] = as_column(iota(x.sym_size(0), x.device()), rank + 1);
  Dims from(rank), to(rank);
  std::iota(from.begin(), from.end(), 1);
  std::iota(to.begin(), to.end(), first);
  return Indexing(x, indices).run().movedim(from, to);
}

Tensor indexed(const Tensor& x, Indices indices) {
  const auto is_elsewhere = [](const Tensor& t) {
    return is_jagged(t) && !position_of(t).is_first();
  };
  if (is_elsewhere(x)) {
    return index_one_dim(x, indices);
  }
  if (!indices.empty() && is_jagged(indices[0]) && is_mask(indices[0])) {
    TORCH_CHECK_NOT_IMPLEMENTED(
        !is_elsewhere(indices[0]),
        "indexing: a jagged mask must have its batch in dim 0, but has shape ",
        indices[0].sym_sizes());
    return select_by_mask(x, indices);
  }
  if (!is_jagged(x)) {
    return look_up(x, indices);
  }
  if (std::ranges::any_of(indices, is_elsewhere)) {
    indices = without_masks(x, indices);
    if (!indices[0].defined()) {
      return index_by_hidden(x, indices);
    }
    const Alignment alignment("indexing", defined_among(indices));
    TORCH_CHECK_NOT_IMPLEMENTED(alignment.position().is_first(),
                                "indexing: jagged indices into a jagged tensor must have their "
                                "batch in dim 0, and index the "
                                "batch too, as in x[torch.arange(batch)[:, None], i]");
    for (Tensor& index : indices) {
      index = index.defined() ? alignment.operand(index) : index;
    }
  }
  return Indexing(x, indices).run();
}

Results index(Call& call) {
  return indexed(call.tensor(), indices_of(call));
}

Results index_put_(Call& call) {
  const Tensor self = call.tensor();
  const Indices indices = indices_of(call);
  TORCH_CHECK_NOT_IMPLEMENTED(
      is_jagged(self), call.name(),
      ": a dense tensor cannot be written through jagged indices or values. Use their values()");
  const Selector select = [&](const Tensor& x) {
    return has_lists(call) ? dense_index(x, indices) : indexed(x, indices);
  };
  assign(self, select, call.tensor("values"), call["accumulate"].toBool());
  return self;
}

Results index_put(Call& call) {
  call[0] = call.tensor().clone();
  return index_put_(call);
}

void require_not_negative(const Tensor& index) {
  require(index >= 0, "index_select: an index must not be negative, but got {0}", {index},
          Fault::Index);
}

Results index_select(Call& call, const Tensor& x, int64_t dim) {
  const Tensor index = call.tensor("index");
  TORCH_CHECK_INDEX(!is_jagged(index) && index.dim() <= 1,
                    "index_select: the index must be a dense vector, but got shape ",
                    index.sym_sizes());
  require_not_negative(index);
  if (is_jagged(x) && structure_of(x).is_ragged(dim) && !structure_of(x).has_one_ragged_dim()) {
    return x.take_along_dim(as_column(index.reshape(-1).to(at::kLong), x.dim()).transpose(0, dim),
                            dim);
  }
  Indices indices(dim + 1);
  indices[dim] = index.reshape(-1);
  return Indexing(x, indices).run();
}

constexpr Facts kSelects{
    .handling = Handling::Aligned, .dims = "dim", .weights = "index", .on_lists = lists::pick};

Results index_select_by_any(Call& call) {
  const Tensor index = call.tensor("index");
  const Tensor self = call.tensor();
  if (!has_hidden_batch(index) || index.dim() != 1 || self.dim() == 0) {
    return run_aligned(call, kSelects, by_dim<index_select, index_select>);
  }
  TORCH_CHECK(index.scalar_type() == at::kLong || index.scalar_type() == at::kInt,
              "index_select: the index must be int32 or int64, but got ", index.scalar_type());
  require_not_negative(unwrap(index).values);
  Indices indices(call.dim(self.dim()) + 1);
  indices.back() = index;
  return indexed(self, indices);
}

// Each sequence's chosen elements, in order.
Results masked_select(Call& call) {
  const std::vector<Tensor> both = at::broadcast_tensors({call.tensor(), call.tensor(1)});
  const Jagged x = unwrap(both[0].flatten(1));
  const Tensor mask = values_as("masked_select", unwrap(both[1].flatten(1)), x.structure);
  TORCH_CHECK(mask.scalar_type() == at::kBool, "masked_select: expected a mask of bools, but got ",
              mask.scalar_type());
  const auto [rows, offsets] = chosen_rows(mask, x.offsets());
  const RaggednessPtr kept = Raggedness::from_offsets(offsets, rows.sym_size(0));
  return wrap({x.values.index_select(0, rows), {kept->in_groups(x.raggedness().groups())}});
}

Results masked_scatter(Call& call) {
  const std::vector<Tensor> both = at::broadcast_tensors({call.tensor(), call.tensor(1)});
  const Jagged x = unwrap(both[0].flatten(1));
  const Tensor mask = values_as("masked_scatter", unwrap(both[1].flatten(1)), x.structure);
  return wrap({x.values.masked_scatter(mask, call.tensor(2).reshape(-1)), x.structure})
      .reshape_as(both[0]);
}

// Rows of (sequence, index in each other dim), as for a dense batch.
template <bool kAsTuple>
Results nonzero(Call& call) {
  const Tensor x = call.tensor();
  const Jagged mask = unwrap(x.to(at::kBool).flatten(1));
  const auto [cells, offsets] = chosen_rows(mask.values, mask.offsets());
  const RaggednessPtr kept = Raggedness::from_offsets(offsets, cells.sym_size(0));
  std::vector<Tensor> columns(x.dim());
  columns[0] = kept->spread(iota(x.sym_size(0), x.device()));
  columns[1] = cells - kept->spread(mask.raggedness().starts());
  for (int64_t d = x.dim() - 1; d > 1; --d) {
    const Tensor size = structure_of(x).is_ragged(d)
                            ? kept->spread(structure_of(x).along(d)->lengths())
                            : at::full({}, at::Scalar(x.sym_size(d)), cells.options());
    const Tensor quotient = at::div(columns[1], size, "trunc");
    columns[d] = std::exchange(columns[1], quotient) - quotient * size;
  }
  return kAsTuple ? Results(columns) : Results(at::stack(columns, 1));
}

template <bool kLower>
Results triangle(Call& call) {
  const Tensor x = call.tensor();
  const Structure& structure = structure_of(x);
  const SymInt offset = call["diagonal"].toSymInt();
  if (!is_ragged(offset) && x.dim() > 3 && !structure.is_ragged(x.dim() - 1) &&
      !structure.is_ragged(x.dim() - 2)) {
    return on_values(call, 2);
  }
  if (x.dim() < 3) {
    refuse_dim(call, "batch dim");
  }
  const Tensor above = coordinates(x, x.dim() - 1) - coordinates(x, x.dim() - 2);
  const Tensor beyond = is_ragged(offset) ? above - as_column(values_of(offset), x.dim()) : above;
  const at::Scalar diagonal(is_ragged(offset) ? 0 : offset);
  return x.masked_fill(kLower ? beyond > diagonal : beyond < diagonal, 0);
}

const RuleTable kRules(
    "Indexing",
    {
        {"index.Tensor _unsafe_index", index, "KDD", kOwn.with(lists::index)},
        {"index_put", index_put, "KDD", kComposite},
        {"index_put_ _index_put_impl_", index_put_, "KDD", kComposite},
        {"index_select", index_select_by_any, "KDD", kOwn.with([](Call& call, RuleFunction usual) {
           return run_on_lists(call, kSelects, usual);
         })},
        {"masked_select", masked_select, "D", kAcrossBatch.with(lists::masked_select)},
        {"masked_scatter", masked_scatter, "D", kAcrossBatch},
        {"nonzero argwhere", nonzero<false>, "C", kAcrossBatch.with(lists::nonzero)},
        {"nonzero_numpy where.", nonzero<true>, "C", kAcrossBatch.with(lists::nonzero)},
        {"tril", triangle<true>, "-CD", kOnMatrices},
        {"triu", triangle<false>, "-CD", kOnMatrices},
    });

} // namespace
} // namespace jagged
