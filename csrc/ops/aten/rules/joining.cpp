// Joining and repeating.
#include "ops/aten/helpers/along.h"
#include "ops/aten/helpers/broadcast.h"
#include "ops/aten/helpers/select_sequences.h"
#include "ops/aten/lists/rules.h"
#include "ops/jagged/ranges.h"
#include "ops/jagged/reduce.h"

namespace jagged {
namespace {

using Tensors = std::vector<Tensor>;

// A piece as a jagged tensor with the ragged dims of `model`.
Jagged like(const Structure& model, const Tensor& piece, const SymInt& batch) {
  TORCH_CHECK(is_jagged(piece) || piece.sym_size(0) == batch,
              "cat: all pieces must have a batch size of ", batch, ", but got shape ",
              piece.sym_sizes());
  const Dims dims = model.stored_order();
  Jagged x = make_ragged("cat", piece, dims[0], batch);
  for (const int64_t d : model.minor_dims) {
    x = x.structure.is_ragged(d) ? x : make_ragged("cat", wrap(x), d, batch);
  }
  TORCH_CHECK(x.structure.stored_order().size() == dims.size(),
              "cat: all pieces must be ragged in the same dims, but one is ragged in dim ",
              model.dim, " and another has shape ", piece.sym_sizes());
  return x.in_order(dims);
}

Tensor cat_batches(const Tensors& pieces, const Structure& model) {
  std::vector<Structure> structures;
  Tensors values;
  for (const Tensor& piece : pieces) {
    const Jagged x = like(model, piece, piece.sym_size(0));
    values.push_back(x.values);
    structures.push_back(x.structure);
  }
  const Tensor all = at::cat(values, model.dim - 1);
  const SymInt rows = all.sym_size(model.dim - 1);
  Axes axes = model.axes();
  for (Axis& axis : axes) {
    Tensors lengths;
    for (const Structure& structure : structures) {
      lengths.push_back(structure.along(axis.dim)->lengths());
    }
    axis.lengths =
        Raggedness::from_lengths(at::cat(lengths), model.box ? std::nullopt : std::optional(rows));
  }
  return wrap({all, Structure::of(axes, {}, rows)});
}

Tensor cat_ragged(const Tensors& pieces, const Structure& model, int64_t dim) {
  at::ScalarType dtype = pieces[0].scalar_type();
  std::vector<Along> parts;
  for (const Tensor& piece : pieces) {
    dtype = at::promote_types(dtype, piece.scalar_type());
    parts.emplace_back(like(model, piece, model.raggedness->batch()), dim);
    parts[0].require_same_segments("cat", parts.back());
  }
  Tensors values, offsets;
  for (const Along& part : parts) {
    values.push_back(cast(part.rows(), dtype));
    offsets.push_back(part.offsets());
  }
  const Tensor rows = prim::cat(values, offsets);
  Tensor total = parts[0].lengths()->offsets();
  for (const Along& part : std::span(parts).subspan(1)) {
    total = total + part.lengths()->offsets();
  }
  return parts[0]
      .resized(Raggedness::from_offsets(total,
                                        model.box ? std::nullopt : std::optional(rows.sym_size(0))))
      .wrap(rows);
}

Results cat(Call& call) {
  Tensors pieces = call[0].toTensorVector();
  // As in dense cat, an empty vector stands for nothing of any shape.
  std::erase_if(pieces, [](const Tensor& piece) {
    return piece.dim() == 1 && known_equal(piece.sym_numel(), 0);
  });
  const Tensor first = *std::ranges::max_element(pieces, {}, [](const Tensor& piece) {
    return is_jagged(piece) ? structure_of(piece).stored_order().size() : 0;
  });
  const Structure model = structure_of(first).packed();
  for (const Tensor& piece : pieces) {
    TORCH_CHECK(piece.dim() == first.dim(), "cat: all pieces must have ", first.dim(),
                " dims, but got shape ", piece.sym_sizes());
  }
  const int64_t dim = call.dim(first.dim());
  if (dim == 0) {
    return cat_batches(pieces, model);
  }
  if (model.is_ragged(dim)) {
    return cat_ragged(pieces, model, dim);
  }
  Tensors values;
  for (const Tensor& piece : pieces) {
    values.push_back(values_as("cat", like(model, piece, first.sym_size(0)), model));
  }
  return wrap({at::cat(values, dim - 1), model});
}

Results stack(Call& call) {
  Tensors pieces = call[0].toTensorVector();
  const int64_t dim = call.dim(pieces[0].dim() + 1);
  for (Tensor& piece : pieces) {
    TORCH_CHECK(piece.dim() == pieces.back().dim(), "stack: all pieces must have ",
                pieces.back().dim(), " dims, but got shape ", piece.sym_sizes());
    piece = piece.unsqueeze(dim);
  }
  return at::cat(pieces, dim);
}

// x is batch-first, and no count is ragged.
Tensor repeated(Tensor x, SymShape counts) {
  for (int64_t d = 0; d < x.dim(); ++d) {
    if ((d == 0 || structure_of(x).is_ragged(d)) && !known_equal(counts[d], 1)) {
      const int64_t count = std::exchange(counts[d], 1).guard_int(__FILE__, __LINE__);
      TORCH_CHECK(count >= 0, "repeat: counts must not be negative, but got ", count);
      x = count == 0 ? x.slice(d, 0, 0) : at::cat(Tensors(count, x), d);
    }
  }
  const Jagged tiles = unwrap(x);
  return wrap({tiles.values.repeat_symint(SymIntArrayRef(counts).slice(1)), tiles.structure});
}

// With `kPadsCounts`, missing counts are 1.
template <bool kPadsCounts>
Results repeat(Call& call) {
  Tensor x = call.tensor();
  SymShape counts = concat({}, call[1].toSymIntVector());
  if (kPadsCounts && std::ssize(counts) < x.dim()) {
    counts = concat(SymShape(x.dim() - counts.size(), SymInt(1)), counts);
  }
  TORCH_CHECK(std::ssize(counts) >= x.dim(), call.name(), ": expected a count for each of the ",
              x.dim(), " dims, but got ", SymIntArrayRef(counts));
  while (x.dim() < std::ssize(counts)) {
    x = x.unsqueeze(0);
  }
  // expand makes a dim of size 1 ragged, or the batch.
  SymShape sizes(x.dim(), SymInt(-1));
  bool expands = false;
  for (int64_t d = 0; d < x.dim(); ++d) {
    if (is_ragged(counts[d]) || (has_hidden_batch(x) && is_number(x.sym_size(d), 1))) {
      sizes[d] = std::exchange(counts[d], 1);
      TORCH_CHECK(is_ragged(sizes[d]) || sizes[d] >= 0, call.name(),
                  ": counts must not be negative, but got ", sizes[d]);
      expands = true;
    }
  }
  x = expands ? x.expand_symint(sizes) : x;
  if (!is_jagged(x)) {
    return x.repeat_symint(counts);
  }
  const BatchPosition position = position_of(x);
  return with_batch(repeated(with_batch(x, kFirst), position.stored(counts, 1)), position);
}

Results interleave_batch(Call& call, const Tensor& x, int64_t) {
  return take_sequences(x, call.on(iota(x.sym_size(0), x.device())).tensor());
}

// By one count, or by a (batch, j) tensor with a count for each row.
Results interleave_ragged(Call& call, const Tensor& x, int64_t dim) {
  const Along along(x, dim);
  Tensor lengths;
  if (is_jagged(call[1])) {
    TORCH_CHECK(call.tensor(1).dim() == 2 && !along.structure().box,
                "repeat_interleave: jagged repeats must have shape (batch, j) and the input one "
                "ragged dim, but got ",
                call.tensor(1).sym_sizes(), " and ", x.sym_sizes());
    call[1] = values_as("repeat_interleave", unwrap(call.tensor(1)), {along.lengths(), 1});
    lengths = prim::sum(call.tensor(1), along.offsets(), std::nullopt);
  } else if (call[1].isTensor()) {
    TORCH_CHECK(call.tensor(1).sym_numel() == 1,
                "repeat_interleave: along a ragged dim, repeats must be one number or jagged, but "
                "got shape ",
                call.tensor(1).sym_sizes());
    lengths = along.lengths()->lengths() * call.tensor(1).view({});
  } else {
    lengths = along.lengths()->lengths() * at::Scalar(call[1].toSymInt());
  }
  call["dim"] = 0;
  const Tensor rows = call.on(along.rows()).tensor();
  return along
      .resized(Raggedness::from_lengths(
          lengths, along.structure().box ? std::nullopt : std::optional(rows.sym_size(0))))
      .wrap(rows);
}

Results repeat_interleave(Call& call) {
  if (call["dim"].isNone()) {
    call[1] = is_jagged(call[1]) ? call.tensor(1).reshape(-1) : call[1];
    return call.on(call.tensor().reshape(-1));
  }
  return by_dim<interleave_ragged, interleave_batch>(call);
}

const RuleTable kRules("Joining and rearranging",
                       {
                           {"cat concat concatenate", cat, "DKD", kAlongDim.with(lists::join)},
                           {"stack", stack, "DDD", kComposite},
                           {"repeat", repeat<false>, "DKD", kOwn.with(lists::repeat)},
                           {"tile", repeat<true>, "DKD", kOwn.with(lists::repeat)},
                           {"repeat_interleave.self_int repeat_interleave.self_Tensor",
                            repeat_interleave,
                            "KDD",
                            {.handling = Handling::Aligned,
                             .dims = "dim",
                             .weights = "repeats",
                             .on_lists = lists::pick}},
                       });

} // namespace
} // namespace jagged
