// Views that add, drop, reorder or stretch dims.
#include "core/tensor/construct.h"
#include "core/tracing/untraced_op.h"
#include "ops/aten/engine/undecided.h"
#include "ops/aten/engine/write.h"
#include "ops/aten/helpers/along.h"
#include "ops/aten/helpers/broadcast.h"
#include "ops/aten/helpers/expand.h"
#include "ops/aten/lists/rules.h"

namespace jagged {
namespace {

// A view op on the values that leaves the ragged dims where they are, and alters the last `count`.
Results same_dims_but(Call& call, int64_t count) {
  const Tensor self = call.tensor();
  const ReplayViews replay;
  const Jagged x = unwrap_view(self);
  TORCH_CHECK(x.structure.ends_in_regular(count, self.dim()), call.name(),
              ": the last dim must be regular, but got shape ", self.sym_sizes());
  return view_of(self, {call.on(x.values).tensor(), x.structure});
}

template <int64_t kAltered>
Results same_dims(Call& call) {
  return same_dims_but(call, kAltered);
}

Results view_dtype(Call& call) {
  const bool same_size = c10::elementSize(call[1].toScalarType()) == call.tensor().itemsize();
  return same_dims_but(call, same_size ? 0 : 1);
}

// `order` lists shown dims.
Tensor permuted(const Tensor& self, at::IntArrayRef order) {
  const ReplayViews replay;
  const Jagged x = unwrap_view(self);
  const BatchPosition before = x.structure.batch;
  Dims inner(before.is_uniform() ? 1 : 0); // the order of the values' dims
  BatchPosition after = before;
  for (int64_t d = 0; d < std::ssize(order); ++d) {
    if (before.is_at(order[d])) {
      after = BatchPosition::at(d);
    } else {
      inner.push_back(before.stored_dim(order[d]) - 1);
    }
  }
  Structure structure = x.structure.moved(
      [&](int64_t d) { return std::ranges::find(inner, d - 1) - inner.begin() + 1; });
  structure.batch = after;
  return view_of(self, {x.values.permute(inner), std::move(structure)});
}

Dims identity(int64_t rank) {
  Dims order(rank);
  std::iota(order.begin(), order.end(), 0);
  return order;
}

Results permute(Call& call) {
  const Tensor self = call.tensor();
  const Dims order = call.dims(self.dim(), "dims");
  TORCH_CHECK(std::ranges::is_permutation(order, identity(self.dim())),
              "permute: expected each of ", self.dim(), " dims once, but got ",
              at::IntArrayRef(order));
  return permuted(self, order);
}

Results transpose(Call& call) {
  const Tensor self = call.tensor();
  Dims order = identity(std::max<int64_t>(self.dim(), 1));
  std::swap(order[call.dim(self.dim(), "dim0")], order[call.dim(self.dim(), "dim1")]);
  order.resize(self.dim());
  return permuted(self, order);
}

Results t(Call& call) {
  TORCH_CHECK(call.tensor().dim() <= 2, "t: expected at most 2 dims, but got shape ",
              call.tensor().sym_sizes());
  return call.tensor().transpose(0, -1);
}

Results unsqueeze(Call& call) {
  const Tensor self = call.tensor();
  const int64_t dim = call.dim(self.dim() + 1);
  const ReplayViews replay;
  const Jagged x = unwrap_view(self);
  const BatchPosition position = x.structure.batch.after_insert(dim);
  Structure structure = x.structure.after_insert(position.stored_dim(dim));
  structure.batch = position;
  return view_of(self, {x.values.unsqueeze(position.stored_dim(dim) - 1), structure});
}

// The batch dim and ragged dims go only when they are named.
Results squeeze(Call& call) {
  const Tensor self = call.tensor();
  const bool named = call.find("dim") != nullptr;
  Dims dims = named && self.dim() > 0 ? call.dims(self.dim()) : identity(self.dim());
  std::ranges::sort(dims, std::greater{});
  const ReplayViews replay;
  Tensor x = self.alias();
  for (const int64_t d : dims) {
    if (!is_jagged(x)) {
      x = x.squeeze(d);
      continue;
    }
    const Structure structure = structure_of(x);
    const int64_t stored = structure.batch.stored_dim(d);
    if (structure.is_ragged(stored)) {
      const Raggedness& lengths = *structure.along(stored);
      if (named && (lengths.opaque() || lengths.known_uniform(1))) {
        lengths.require_length("squeeze", 1, "a ragged dim is named");
        x = x.select(d, 0);
      }
    } else if (stored == 0) {
      x = named && known_equal(x.sym_size(d), 1) ? x.select(d, 0) : x;
    } else if (known_equal(x.sym_size(d), 1)) {
      Structure rest = structure.after_remove({stored});
      rest.batch = structure.batch.after_remove({d});
      x = view_of(x, {unwrap_view(x).values.squeeze(stored - 1), rest});
    }
  }
  return x;
}

Results expand(Call& call) {
  return expand_to(call.tensor(), call[1].toSymIntVector());
}

Results expand_as(Call& call) {
  const Tensor other = call.tensor(1);
  return expand_to(call.tensor(), other.sym_sizes(),
                   is_jagged(other) ? std::optional(position_of(other)) : std::nullopt);
}

Tensor expand_dense(const Tensor& dense, SymIntArrayRef sizes) {
  return with_either_reading({dense}, {.returns_view = true},
                             [sizes = sizes.vec()](const torch::jit::Stack& arguments) {
                               return expand_to(arguments[0].toTensor(), sizes);
                             })
      .tensor();
}

// torch.compile makes an output that aliases an input this way. The sizes and strides are those of
// some view of the same values.
Tensor restrided(const Tensor& self, SymIntArrayRef sizes, SymIntArrayRef strides,
                 std::optional<SymInt> offset) {
  const ReplayViews replay;
  const Tensor values = is_jagged(self) ? unwrap_view(self).values : self;
  if (!any_ragged(sizes)) {
    return values.as_strided_symint(sizes, strides, std::move(offset));
  }
  TORCH_CHECK_NOT_IMPLEMENTED(
      std::ranges::count_if(sizes, is_ragged) == 1 && !strides.empty() && is_ragged(strides[0]),
      "as_strided: expected one ragged size, and a ragged stride for the batch in dim 0, but got "
      "sizes ",
      sizes, " and strides ", strides);
  const int64_t dim = std::ranges::find_if(sizes, is_ragged) - sizes.begin();
  std::vector<SymInt> steps = strides.vec();
  const Shape shape = parse_strided_shape("as_strided", sizes, steps, {nullptr, dim});
  return wrap_view(
      {values.as_strided_symint(shape.values, steps, std::move(offset)), shape.structure});
}

Results as_strided(Call& call) {
  return restrided(call.tensor(), call["size"].toSymIntVector(), call["stride"].toSymIntVector(),
                   call.get<SymInt>("storage_offset"));
}

Tensor ragged_diagonal(const Tensor& self, int64_t offset, int64_t first, int64_t second) {
  const SymInt batch = self.sym_size(0);
  const Jagged x =
      make_ragged("diagonal", wrap(make_ragged("diagonal", self, first, batch)), second, batch);
  const Dims order = x.structure.stored_order();
  const std::vector<Tensor> all_strides = x.structure.box->strides();
  const auto stride = [&](int64_t d) {
    return all_strides[std::ranges::find(order, d) - order.begin()];
  };
  const auto length = [&](int64_t d) { return x.structure.along(d)->lengths(); };
  const int64_t down = std::max<int64_t>(-offset, 0);
  const int64_t across = std::max<int64_t>(offset, 0);
  Sides sides;
  Dims dims;
  std::vector<Tensor> strides;
  for (const auto& [d, lengths] : x.structure.axes()) {
    if (d != first && d != second) {
      sides.push_back(lengths);
      dims.push_back(d - (first < d ? 1 : 0) - (second < d ? 1 : 0));
      strides.push_back(stride(d));
    }
  }
  sides.push_back(Raggedness::from_lengths(
      at::minimum(length(first) - down, length(second) - across).clamp_min(0)));
  dims.push_back(self.dim() - 2);
  strides.push_back(stride(first) + stride(second));
  const BoxPtr kept = Box::of(sides);
  const Tensor starts = x.raggedness().starts() + stride(first) * down + stride(second) * across;
  return wrap(Jagged::from_cells(x.cells().index_select(0, kept->places(starts, strides)),
                                 Structure::of(kept, dims)));
}

Results diagonal(Call& call) {
  const Tensor self = call.tensor();
  const int64_t first = call.dim(self.dim(), "dim1");
  const int64_t second = call.dim(self.dim(), "dim2");
  const int64_t offset = call["offset"].toInt();
  const Structure& structure = structure_of(self);
  TORCH_CHECK(first != second, "diagonal: the two dims must differ, but both are ", first);
  if (first == 0 || second == 0) {
    refuse_dim(call, "batch dim");
  }
  if (!structure.is_ragged(first) && !structure.is_ragged(second)) {
    const ReplayViews replay;
    return view_of(self, {unwrap_view(self).values.diagonal(offset, first - 1, second - 1),
                          structure.after_remove({first, second})});
  }
  const Selector select = [=](const Tensor& x) {
    return ragged_diagonal(x, offset, first, second);
  };
  return in_place_of_view(select(self), self, select);
}

const RuleTable kRules(
    "Views", {
                 {"alias _conj _neg_view view_as_real real imag", same_dims<0>, "V", kLayout},
                 {"view_as_complex", same_dims<1>, "V", kLayout},
                 {"view.dtype", view_dtype, "V", kLayout},
                 {"permute", permute, "VVV", kOwn.with(lists::permute)},
                 {"transpose", transpose, "VVV", kOwn.with(lists::permute)},
                 {"t", t, "V", kComposite},
                 {"adjoint mH mT moveaxis movedim numpy_T swapaxes swapdims conj positive "
                  "linalg_diagonal",
                  decompose, "V", kComposite},
                 {"unsqueeze", unsqueeze, "VVV", kLayout},
                 {"squeeze", squeeze, "VKV", kLayout},
                 {"expand broadcast_to", expand, "-KV", kLayout},
                 {"expand_as", expand_as, "-KV", kLayout},
                 {"as_strided", as_strided, "V", kOwn},
                 {"diagonal",
                  diagonal,
                  "-KV",
                  {.handling = Handling::Aligned, .dims = "dim1 dim2", .drops_dims = true}},
             });

} // namespace

// For a dense tensor and ragged sizes, which no rule gets to see.
TORCH_LIBRARY_FRAGMENT(jagged, m) {
  define_like_rule(m, "_expand(Tensor dense, SymInt[] sizes) -> Tensor", expand_dense);
  define_like_rule(m,
                   "_as_strided(Tensor(a) dense, SymInt[] sizes, SymInt[] strides, SymInt? "
                   "offset=None) -> Tensor(a)",
                   restrided);
}

} // namespace jagged
