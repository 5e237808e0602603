// Indexing by tensors and masks, of which each sequence may have its own.
#include "ops/aten/engine/write.h"
#include "ops/aten/scope/hidden.h"
#include "ops/jagged/reduce.h"

namespace jagged {
namespace {

// One for each dim that is indexed or skipped; undefined for a skipped one.
using Indices = std::vector<Tensor>;

c10::List<OptionalTensor> as_list(const Indices& indices) {
  c10::List<OptionalTensor> list;
  for (const Tensor& index : indices) {
    list.push_back(index.defined() ? OptionalTensor(index) : std::nullopt);
  }
  return list;
}

// Each of the rows as often as its count says. A count may be a bool.
Tensor repeated(const Tensor& rows, const Rows& counts) {
  const Tensor result = counts.values.scalar_type() == at::kBool
                            ? rows.masked_select(counts.values)
                            : rows.repeat_interleave(counts.values, 0);
  const Tensor lengths = prim::sum(counts.values, counts.lengths->offsets(), std::nullopt);
  return wrap_hidden(result, Raggedness::from_lengths(lengths, result.sym_size(0)));
}

// For each dim, the indices of the elements that are not zero.
Indices coordinates_of(const Tensor& x) {
  if (!is_jagged(x)) {
    return x.nonzero_numpy();
  }
  TORCH_CHECK_NOT_IMPLEMENTED(x.dim() > 0, "nonzero: expected a dim, but got none");
  const Rows mask(cast(x, at::kBool).flatten());
  Indices columns(x.dim());
  columns[0] = repeated(mask.lengths->positions(), mask);
  for (int64_t d = x.dim() - 1; d > 0; --d) {
    const Tensor size = size_as_tensor(x.sym_size(d), x.device());
    columns[d] = columns[0].remainder(size);
    columns[0] = columns[0].div(size, "floor");
  }
  return columns;
}

Indices without_masks(const Tensor& x, const IValue& given) {
  Indices indices;
  for (const IValue& item : given.toListRef()) {
    const Tensor index = item.isNone() ? Tensor() : item.toTensor();
    if (!index.defined() ||
        (index.scalar_type() != at::kBool && index.scalar_type() != at::kByte)) {
      TORCH_CHECK_INDEX(
          !index.defined() || index.scalar_type() == at::kLong || index.scalar_type() == at::kInt,
          "an index must be int64, int32 or bool, but got ", index.scalar_type());
      indices.push_back(index.defined() ? index.to(x.device(), at::kLong) : index);
      continue;
    }
    TORCH_CHECK_INDEX(
        index.dim() > 0 && std::ssize(indices) + index.dim() <= x.dim() &&
            same_sizes(x.sym_sizes().slice(indices.size(), index.dim()), index.sym_sizes()),
        "a mask of shape ", index.sym_sizes(), " does not fit shape ", x.sym_sizes());
    std::ranges::copy(coordinates_of(index.to(x.device())), std::back_inserter(indices));
  }
  TORCH_CHECK_INDEX(std::ssize(indices) <= x.dim(), "too many indices for shape ", x.sym_sizes());
  indices.resize(x.dim());
  return indices;
}

Tensor with_ones_after(Tensor index, int64_t count) {
  for (int64_t i = 0; i < count; ++i) {
    index = index.unsqueeze(-1);
  }
  return index;
}

void require_true(const Tensor& holds, const char* message) {
  require((is_jagged(holds) ? unwrap(holds).values : holds).flatten(), message);
}

// The values of x as a dense table, and the row of it that the indices of the ragged dims name.
std::pair<Tensor, Tensor> table_and_row(const Tensor& x, const Indices& indices) {
  const Jagged stored = unwrap(x);
  const Structure& structure = stored.structure;
  const auto length = [&](int64_t dim) { return number_of_each(structure.along(dim)->lengths()); };
  const auto position = [&](int64_t dim) {
    const Tensor index = indices[dim - 1] + (indices[dim - 1] < 0) * length(dim);
    require_true((index >= 0).logical_and(index < length(dim)), "an index is out of bounds");
    return index;
  };
  const Tensor start = number_of_each(stored.raggedness().starts());
  if (structure.batch.is_uniform()) {
    return {stored.values, start};
  }
  Tensor cell = position(structure.dim);
  for (const int64_t dim : structure.minor_dims) {
    cell = cell * length(dim) + position(dim);
  }
  return {stored.cells(), start + cell};
}

// A ragged dim that is not indexed gets all its positions as one more index. Then each element's
// row is known, and the rest is a lookup in a dense table.
Tensor indexed(const Tensor& x, Indices indices) {
  Dims taken, spare, others;
  int64_t rank = 0;
  for (int64_t d = 0; d < x.dim(); ++d) {
    (indices[d].defined() ? taken : is_ragged(x.sym_size(d)) ? spare : others).push_back(d);
    rank = indices[d].defined() ? std::max(rank, indices[d].dim()) : rank;
  }
  TORCH_CHECK_NOT_IMPLEMENTED(!taken.empty(), "indexing: expected an index, but got none");
  const bool is_adjacent = taken.back() - taken[0] + 1 == std::ssize(taken);
  const BatchPosition position = position_of(x);
  if (is_adjacent && std::ranges::none_of(taken, [&](int64_t d) {
        return is_jagged(indices[d]) || is_ragged(x.sym_size(d));
      })) {
    const Jagged stored = unwrap(x);
    indices.insert(indices.begin(), position.hidden_dims() - 1, Tensor());
    return wrap(
        {at::index(stored.values, as_list(indices)),
         stored.structure.after_insert(position.stored_dim(taken[0]), rank - std::ssize(taken))});
  }

  for (const int64_t d : taken) {
    indices[d] = with_ones_after(indices[d], std::ssize(spare));
  }
  for (int64_t later = std::ssize(spare); const int64_t d : spare) {
    indices[d] = with_ones_after(positions_in(structure_of(x).along(d + 1)->packed()), --later);
  }
  const auto [table, row] = table_and_row(x, indices);
  Indices inner{row};
  for (int64_t d = 0; d < x.dim(); ++d) {
    if (!is_ragged(x.sym_size(d))) {
      inner.push_back(indices[d]);
    }
  }
  // It has the dims of the indices, then the spare ones, then the others.
  const Tensor found = at::index(table, as_list(inner));
  spare.append(others);
  Dims order(spare.size());
  std::iota(order.begin(), order.end(), rank);
  std::ranges::sort(order, {}, [&](int64_t d) { return spare[d - rank]; });
  for (int64_t d = 0; d < rank; ++d) {
    order.insert(order.begin() + (is_adjacent ? taken[0] : 0) + d, d);
  }
  return found.permute(order);
}

Results index(Call& call) {
  const Tensor x = call.tensor();
  const Indices indices = without_masks(x, call["indices"]);
  if (is_jagged(x)) {
    return indexed(x, indices);
  }
  call["indices"] = as_list(indices);
  return run_usual_rule(call);
}

Tensor put(const Tensor& x, const Indices& indices, const Tensor& values, bool accumulate) {
  const Selector select = [&](const Tensor& whole) { return indexed(whole, indices); };
  assign(x, select, values, accumulate);
  return x;
}

Tensor copy_of(const Tensor& x) {
  return hidden(x).clone(at::MemoryFormat::Contiguous);
}

Results index_put(Call& call) {
  const Tensor x = call.writes(0) ? call.tensor() : copy_of(call.tensor());
  needs(call.tensor("values").dtype() == x.dtype(), call);
  return put(x, without_masks(x, call["indices"]), call.tensor("values"),
             call["accumulate"].toBool());
}

// The argument "index", as the index of the argument "dim".
Indices along_dim(Call& call, bool counts_from_end = false) {
  const Tensor x = call.tensor(), index = call.tensor("index");
  needs(x.dim() > 0 && index.dim() <= 1 &&
            (index.scalar_type() == at::kLong || index.scalar_type() == at::kInt),
        call);
  if (!counts_from_end) {
    require_true(index >= 0, "an index is negative");
  }
  Indices indices(x.dim());
  indices[call.dim(x.dim())] = cast(index, at::kLong).flatten();
  return indices;
}

Results index_select(Call& call) {
  return at::index(call.tensor(), as_list(along_dim(call)));
}

template <bool kAdds>
Results index_copy(Call& call) {
  const Tensor x = copy_of(call.tensor()), source = call.tensor("source");
  const Indices indices = along_dim(call);
  needs(source.dtype() == x.dtype() && source.dim() == x.dim(), call);
  const at::Scalar alpha = call.get<at::Scalar>("alpha").value_or(1);
  return put(x, indices, alpha.equal(1) ? source : source * alpha, kAdds);
}

Tensor value_of(Call& call) {
  const Tensor x = call.tensor();
  const Tensor value = call["value"].isTensor() ? call.tensor("value")
                                                : at::full({}, call["value"].toScalar(),
                                                           x.options().layout(at::kStrided));
  needs(value.dim() == 0, call);
  return value.to(x.device(), x.scalar_type());
}

Results index_fill(Call& call) {
  const Tensor x = hidden(call.tensor());
  const Tensor yes = at::ones({}, at::device(x.device()).dtype(at::kBool));
  const Tensor mask = at::zeros_like(x, at::kBool, {}, {}, {}, at::MemoryFormat::Contiguous);
  return at::where(put(mask, along_dim(call, true), yes, false), value_of(call), x);
}

Results masked_fill(Call& call) {
  return at::where(call.tensor("mask"), value_of(call), call.tensor());
}

Results fill(Call& call) {
  return at::empty_like(hidden(call.tensor())).copy_(value_of(call));
}

std::vector<Tensor> with_mask(Call& call) {
  needs(call.tensor("mask").scalar_type() == at::kBool, call);
  return at::broadcast_tensors({call.tensor(), call.tensor("mask")});
}

Results masked_select(Call& call) {
  const std::vector<Tensor> both = with_mask(call);
  const Rows mask(both[1].flatten());
  return repeated(mask.of(both[0].flatten()), mask);
}

Results masked_scatter(Call& call) {
  const std::vector<Tensor> both = with_mask(call);
  const Tensor source = call.tensor("source");
  needs(source.dtype() == both[0].dtype(), call);
  const Rows mask(both[1].flatten());
  const Tensor counts = prim::sum(mask.values, mask.lengths->offsets(), std::nullopt);
  const Tensor used = at::take(source, positions_in(Raggedness::from_lengths(counts)));
  return mask.wrap(mask.of(both[0].flatten()).masked_scatter(mask.values, unwrap(used).values))
      .reshape_symint(both[0].sym_sizes());
}

Results take(Call& call) {
  needs(call.tensor(1).scalar_type() == at::kLong, call);
  return at::index(call.tensor().flatten(), as_list({call.tensor(1)}));
}

template <bool kAsTuple>
Results nonzero(Call& call) {
  const Indices columns = coordinates_of(call.tensor());
  return kAsTuple ? Results(columns) : Results(at::stack(columns, 1));
}

// The positions 0, 1, 2... of a dim, each as often as its count says.
Tensor repeated_positions(const Tensor& counts) {
  const Rows all(counts);
  return cast(repeated(all.lengths->positions(), all), counts.scalar_type());
}

Results repeat_interleave(Call& call) {
  if (call.find("dim") == nullptr) {
    needs(call.tensor().dim() == 1 && call["output_size"].isNone(), call);
    return repeated_positions(call.tensor());
  }
  if (call["dim"].isNone()) {
    call[0] = call.tensor().flatten();
    call["dim"] = 0;
  }
  const Tensor x = call.tensor();
  needs(call["output_size"].isNone(), call);
  if (!call[1].isTensor()) {
    return run_usual_rule(call);
  }
  needs(call.tensor(1).dim() <= 1, call);
  const int64_t dim = call.dim(x.dim());
  return x.index_select(dim,
                        repeated_positions(hidden(call.tensor(1)).expand_symint(x.sym_size(dim))));
}

const RuleTable kRules(kInScope,
                       {
                           {"index.Tensor _unsafe_index", index, "C", kOwn},
                           {"index_put index_put_ _index_put_impl_", index_put, "C", kOwn},
                           {"index_select", index_select, "C", kOwn},
                           {"index_add", index_copy<true>, "C", kOwn},
                           {"index_copy", index_copy<false>, "C", kOwn},
                           {"index_fill", index_fill, "C", kOwn},
                           {"masked_fill.Tensor", masked_fill, "C", kOwn},
                           {"fill.Tensor", fill, "C", kOwn},
                           {"masked_select", masked_select, "D", kOwn},
                           {"masked_scatter", masked_scatter, "D", kOwn},
                           {"take", take, "C", kOwn},
                           {"nonzero argwhere", nonzero<false>, "C", kOwn},
                           {"nonzero_numpy where.", nonzero<true>, "C", kOwn},
                           {"repeat_interleave", repeat_interleave, "C", kOwn},
                       });

} // namespace
} // namespace jagged
