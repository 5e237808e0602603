#include "core/tensor/construct.h"

#include "core/layout/host_vector.h"
#include "core/layout/ragged_size.h"
#include "core/layout/required_ops.h"
#include "core/tensor/levels.h"

namespace jagged {
namespace {

void check_values(const char* op, const Tensor& values, int64_t dim) {
  TORCH_CHECK(values.layout() == at::kStrided && !values.is_nested() && !values.is_quantized(), op,
              ": the values must be a plain dense tensor, but got a ", values.toString());
  TORCH_CHECK(dim >= 1 && dim <= values.dim(), op, ": the ragged dim must be from 1 to ",
              values.dim(), " for values of shape ", values.sym_sizes(), ", but got ", dim);
}

// Offsets and lengths may stay on the host when the values are on a device.
at::Device vector_device(const Tensor& vector, const Tensor& values) {
  return vector.is_cpu() && !is_opaque(vector) && !is_opaque(values) ? vector.device()
                                                                     : values.device();
}

// Brings vectors from a device to the host, where they are checked, with one wait at most.
void bring_to_host(Tensor& first, OptionalTensor& second) {
  const auto is_away = [](const Tensor& vector) { return !vector.is_cpu() && !is_opaque(vector); };
  if (second && is_away(first) && is_away(*second) && !known_on_host(first).defined()) {
    const Tensor both = on_host(at::cat({first, *second}));
    second = both.slice(0, first.size(0));
    first = both.slice(0, 0, first.size(0));
  }
  for (Tensor* vector : {&first, second ? &*second : &first}) {
    *vector = is_away(*vector) ? on_host(*vector) : *vector;
  }
}

Tensor copy_of(const Tensor& vector) {
  if (!is_host_vector(vector)) {
    return vector.to(at::kLong, false, true, at::MemoryFormat::Contiguous);
  }
  Tensor copy = new_host_vector(vector.numel());
  std::ranges::copy(numbers(vector), copy.data_ptr<int64_t>());
  return copy;
}

RaggednessPtr checked(const char* op, Tensor offsets, OptionalTensor lengths, const SymInt& rows,
                      at::Device device, bool is_slice = false) {
  bring_to_host(offsets, lengths);
  Tensor own = prim::checked_offsets(offsets, lengths, rows, op);
  if (!lengths) {
    RaggednessPtr packed = Raggedness::from_offsets(std::move(own), rows)->to(device);
    if (!packed->opaque()) {
      mark_validated(packed->offsets(), rows.expect_int());
    }
    return packed;
  }
  return Raggedness::with_holes(std::move(own), copy_of(*lengths), rows, is_slice)->to(device);
}

void check_hint(const char* op, const Raggedness& raggedness, const std::optional<SymInt>& hint,
                bool is_max) {
  if (!hint || (!raggedness.opaque() && (is_max ? raggedness.facts().longest <= *hint
                                                : raggedness.facts().shortest >= *hint))) {
    return;
  }
  const Tensor& lengths = raggedness.lengths_to_check();
  const Tensor limit = at::full_like(lengths, at::Scalar(*hint));
  require(is_max ? lengths <= limit : lengths >= limit,
          c10::str(op, ": ", is_max ? "max" : "min",
                   "_seqlen must bound all lengths, but it is {0} and sequence {} has length {1}"),
          {limit, lengths});
}

SymShape values_shape(SymIntArrayRef sizes, const Structure& structure) {
  SymShape shape(sizes.begin() + 1, sizes.end());
  for (const int64_t d : structure.stored_order()) {
    shape[d - 1] = d == structure.dim ? structure.raggedness->row_count() : 1;
  }
  return shape;
}

// `dims`, and those in which the sequences differ, in order.
Dims with_differing_dims(std::string_view op, at::TensorList sequences, at::IntArrayRef given) {
  Dims dims(given);
  const Tensor& first = sequences[0];
  for (const Tensor& sequence : sequences) {
    for (int64_t d = 0; d < first.dim(); ++d) {
      if (std::ranges::count(dims, d) == 0 && sequence.sym_size(d) != first.sym_size(d)) {
        dims.push_back(d);
      }
    }
  }
  check_ragged_count(op, dims.size());
  std::ranges::sort(dims);
  return dims;
}

RaggednessPtr sizes_along(at::TensorList sequences, int64_t dim) {
  const Tensor& first = sequences[0];
  if (is_opaque(first)) {
    std::vector<Tensor> lengths;
    SymInt rows = 0;
    for (const Tensor& sequence : sequences) {
      rows += sequence.sym_size(dim);
      lengths.push_back(
          at::full({1}, at::Scalar(sequence.sym_size(dim)), first.options().dtype(at::kLong)));
    }
    return Raggedness::from_offsets(offsets_of(at::cat(lengths)), rows);
  }
  std::vector<int64_t> all{0};
  for (const Tensor& sequence : sequences) {
    all.push_back(all.back() + sequence.size(dim));
  }
  return Raggedness::from_offsets(upload(host_vector(all), first.device()), all.back());
}

Jagged joined(at::TensorList sequences, at::IntArrayRef dims) {
  if (dims.size() == 1) {
    return {at::cat(sequences, dims[0]), {sizes_along(sequences, dims[0]), dims[0] + 1}};
  }
  // Images whose channels are innermost stay so.
  const bool cells_first = std::ranges::all_of(
      sequences, [](const Tensor& sequence) { return known_equal(sequence.sym_stride(0), 1); });
  const int64_t place = cells_first ? 0 : dims[0];
  Dims together(dims.size());
  std::iota(together.begin(), together.end(), place);
  std::vector<Tensor> flat;
  for (const Tensor& sequence : sequences) {
    flat.push_back(sequence.movedim(dims, together).flatten(place, together.back()));
  }
  const Tensor cells = at::cat(flat, place);
  Axes axes;
  for (const int64_t d : dims) {
    axes.push_back({d + 1, sizes_along(sequences, d)});
  }
  return Jagged::from_cells(move_dim(cells, place, 0),
                            Structure::of(axes, {}, cells.sym_size(place)));
}

Tensor lists_of(const char* op, const Tensor& values, const Tensor& offsets, int64_t dim) {
  TORCH_CHECK(dim >= 1 && position_of(values).is_at(dim - 1), op, ": the offsets divide dim ",
              dim - 1, " of the values, which must be their batch dim, but got shape ",
              values.sym_sizes());
  const RaggednessPtr lengths =
      checked(op, offsets, std::nullopt, values.sym_size(dim - 1), values.device());
  return batch_as_rows(with_batch(values, kFirst).unsqueeze(dim), {dim, lengths});
}

// Each of the tensors is a sequence, whose rows are its own sequences.
Tensor lists_from(const char* op, at::TensorList sequences) {
  for (size_t i = 0; const Tensor& sequence : sequences) {
    TORCH_CHECK(
        is_jagged(sequence) && position_of(sequence).is_first(), op,
        ": if one sequence is jagged, all must be, with their batch in dim 0, but sequence ", i,
        " has shape ", sequence.sym_sizes());
    ++i;
  }
  const Tensor all = at::cat(sequences);
  return new_batch_as_rows(all.unsqueeze(1), {1, sizes_along(sequences, 0)});
}

Tensor windows_of_jagged(const char* op, const Tensor& source, const Tensor& given_starts,
                         const Tensor& given_lengths) {
  const Jagged x = unwrap_view(source);
  const Raggedness& own = x.raggedness();
  const Tensor starts = given_starts.to(own.device());
  const Tensor lengths = copy_of(given_lengths).to(own.device());
  require(starts.minimum(lengths).minimum(own.lengths() - starts - lengths) >= 0,
          c10::str(op,
                   ": the range must lie within every sequence, but it starts at {0} with length "
                   "{1}, and sequence {} has length {2}"),
          {starts, lengths, own.lengths()});
  const Tensor offsets = own.offsets() + at::constant_pad_nd(starts, {0, 1});
  return view_of(source, {x.values, {Raggedness::with_holes(offsets, lengths, own.row_count())}});
}

void check_form(const char* op, const Tensor& values, at::TensorList tensors, const Form& form) {
  const int64_t count = std::ssize(form.dims);
  check_ragged_count(op, count);
  TORCH_CHECK(form.depth >= 0 && form.depth < count, op,
              ": expected more ragged dims than outer levels, but got ", count, " and ",
              form.depth);
  const int64_t major = form.dims[form.depth];
  check_values(op, values, major);
  TORCH_CHECK(form.batch.dim() <= values.dim(), op,
              ": the place of the batch dim must be from -1 to ",
              std::max<int64_t>(values.dim() + 1, 2), ", but got ", form.batch.code());
  const int64_t spare = std::ssize(tensors) - count;
  TORCH_CHECK(spare == 0 || (spare > 0 && spare <= 2 && count == form.depth + 1), op,
              ": expected offsets for each of ", count,
              " ragged dims, and at most two more vectors for holes, but got ", tensors.size(),
              " tensors");
  for (const Tensor& vector : tensors) {
    check_index_vector(op, "offsets and lengths", vector, values.device());
  }
  for (const int64_t d : form.dims) {
    TORCH_CHECK(d >= 1 && d <= values.dim() && std::ranges::count(form.dims, d) == 1 &&
                    (d == major || values.sym_size(d - 1) == 1),
                op,
                ": each further ragged dim must be another dim, of size 1 in the values, but got ",
                at::IntArrayRef(form.dims), " for values of shape ", values.sym_sizes());
  }
}

// The structure of these stored sizes. Its first ragged size has the batch's sequences.
Structure structure_with(SymIntArrayRef sizes, const RaggednessPtr& candidate) {
  if (const std::optional<Axis> level = outer_level_in(sizes)) {
    SymShape inner = concat({}, sizes);
    inner[level->dim] = 1;
    return structure_with(inner, candidate).within(*level);
  }
  Axes axes;
  for (int64_t d = 1; d < std::ssize(sizes); ++d) {
    if (is_ragged(sizes[d])) {
      axes.push_back({d, raggedness_of(sizes[d], candidate)->packed()});
    }
  }
  return Structure::of(axes);
}

} // namespace

Tensor from_values(const Tensor& values, const Tensor& offsets, const OptionalTensor& lengths,
                   int64_t dim, std::optional<SymInt> min_length,
                   std::optional<SymInt> max_length) {
  constexpr const char* kOp = "nested_tensor_from_jagged";
  check_offsets_form(kOp, offsets, vector_device(offsets, values));
  if (is_jagged(values)) {
    TORCH_CHECK(!lengths, kOp, ": jagged values take offsets alone, but got lengths too");
    return lists_of(kOp, current(values), offsets, dim);
  }
  check_values(kOp, values, dim);
  if (lengths) {
    check_index_vector(kOp, "lengths", *lengths, vector_device(*lengths, values));
  }
  Jagged x{values, {nullptr, dim}};
  Tensor own = offsets;
  if (!lengths && !is_opaque(offsets)) {
    // Rows before the first offset or after the last belong to no sequence.
    own = on_host(offsets);
    const auto all = numbers(own);
    if (all.front() != 0 || all.back() != values.size(dim - 1)) {
      check_ascending(kOp, all, values.size(dim - 1));
      const ReplayViews replay;
      x.values = values.slice(dim - 1, all.front(), all.back());
      own = own - all.front();
    }
  }
  x.structure.raggedness = checked(kOp, own, lengths, x.values.sym_size(dim - 1), values.device());
  check_hint(kOp, x.raggedness(), min_length, false);
  check_hint(kOp, x.raggedness(), max_length, true);
  return wrap_view(x);
}

Tensor from_windows(const Tensor& padded, const Tensor& given_starts, const Tensor& given_lengths) {
  constexpr const char* kOp = "torch.nested.narrow";
  TORCH_CHECK(padded.dim() >= 2, kOp, ": the tensor must have at least 2 dims, but got shape ",
              padded.sym_sizes());
  if (is_jagged(padded)) {
    const Structure& structure = structure_of(padded);
    TORCH_CHECK(structure.batch.is_first() && structure.dim == 1 && structure.has_one_ragged_dim(),
                kOp, ": a jagged tensor must have shape (batch, j, ...), but got ",
                padded.sym_sizes());
  } else {
    check_values(kOp, padded, 1);
  }
  const SymInt batch = padded.sym_size(0);
  const auto for_each_sequence = [&](const char* name, const Tensor& given) {
    const Tensor vector = given.dim() == 0 ? given.unsqueeze(0) : given;
    check_index_vector(kOp, name, vector, vector_device(vector, padded));
    TORCH_CHECK(known_equal(vector.sym_size(0), 1) || expect(vector.sym_size(0).sym_eq(batch)), kOp,
                ": ", name, " must have 1 or ", batch, " elements, but got ", vector.sym_size(0));
    return cast(known_equal(vector.sym_size(0), batch) ? vector : vector.expand_symint({batch}),
                at::kLong);
  };
  Tensor starts = for_each_sequence("starts", given_starts);
  OptionalTensor lengths = for_each_sequence("lengths", given_lengths);
  if (is_jagged(padded)) {
    return windows_of_jagged(kOp, padded, starts, *lengths);
  }
  bring_to_host(starts, lengths);
  const Tensor offsets = prim::window_offsets(starts, *lengths, padded.sym_size(1));
  const ReplayViews replay;
  const Tensor values =
      padded.view_symint(concat({batch * padded.sym_size(1)}, padded.sym_sizes().slice(2)));
  return wrap_view({values,
                    {Raggedness::with_holes(offsets, copy_of(*lengths), values.sym_size(0))
                         ->to(padded.device())}});
}

Tensor from_start(const Tensor& padded, int64_t start, const Tensor& lengths) {
  if (is_opaque(lengths) || is_watched()) {
    return from_windows(padded, at::full({1}, start, lengths.options().dtype(at::kLong)), lengths);
  }
  const Tensor starts = new_host_vector(padded.dim() > 0 ? padded.size(0) : 1);
  std::fill_n(starts.data_ptr<int64_t>(), starts.numel(), start);
  return from_windows(padded, starts, lengths);
}

Tensor from_sequences(at::TensorList sequences, std::optional<at::ScalarType> dtype,
                      std::optional<at::Device> device) {
  constexpr const char* kOp = "nested_tensor";
  TORCH_CHECK(!sequences.empty(), kOp,
              ": cannot construct a nested tensor from an empty tensor list. For an empty batch, "
              "give offsets [0] to nested_tensor_from_jagged");
  const Tensor& first = sequences[0];
  if (std::ranges::any_of(sequences, [](const Tensor& x) { return is_jagged(x); })) {
    return lists_from(kOp, sequences)
        .to(device.value_or(first.device()), dtype.value_or(first.scalar_type()));
  }
  TORCH_CHECK(first.dim() > 0, kOp,
              ": sequences must have at least 1 dim, but got zero-dim tensors");
  for (size_t i = 0; const Tensor& sequence : sequences) {
    check_values(kOp, sequence, 1);
    TORCH_CHECK(sequence.scalar_type() == first.scalar_type(), kOp,
                ": all sequences must have the same dtype, ", first.scalar_type(),
                ", but sequence ", i, " has ", sequence.scalar_type());
    TORCH_CHECK(sequence.device() == first.device(), kOp,
                ": all sequences must be on the same device, ", first.device(), ", but sequence ",
                i, " is on ", sequence.device());
    TORCH_CHECK(sequence.dim() == first.dim(), kOp, ": all sequences must have the same dim, ",
                first.dim(), ", but sequence ", i, " has shape ", sequence.sym_sizes());
    ++i;
  }
  const Dims dims = with_differing_dims(kOp, sequences, {});
  const Jagged x = joined(sequences, dims.empty() ? Dims{0} : dims);
  const Tensor values =
      x.values.to(device.value_or(first.device()), dtype.value_or(first.scalar_type()));
  const auto moved = [&](const RaggednessPtr& lengths) { return lengths->to(values.device()); };
  return wrap({values, values.device() == first.device() ? x.structure : x.structure.map(moved)});
}

Tensor join_sequences(std::string_view op, at::TensorList sequences, at::IntArrayRef ragged_dims) {
  const Dims dims = with_differing_dims(op, sequences, ragged_dims);
  return dims.empty() ? at::stack(sequences) : wrap(joined(sequences, dims));
}

Tensor from_parts(const Tensor& values, at::TensorList tensors, const Form& form) {
  constexpr const char* kOp = "rebuilding a jagged tensor";
  check_form(kOp, values, tensors, form);
  const size_t count = form.dims.size();
  const SymInt rows = values.sym_size(form.dims[form.depth] - 1);
  // A tracer tells tensors apart by identity, and what it traces was checked when it was made.
  if (is_opaque(tensors[0])) {
    return wrap({values, Structure::from(form, tensors, rows)});
  }
  const size_t sides = count - form.depth;
  std::vector<Tensor> vectors;
  for (size_t i = 0; i < count; ++i) {
    check_offsets_form(kOp, tensors[i], values.device());
    const bool has_holes = i + 1 == count && tensors.size() > count;
    const SymInt own = i + sides < count ? tensors[i + 1].sym_size(0) - 1
                       : sides == 1      ? rows
                                         : numbers(on_host(tensors[i])).back();
    const Structure valid{checked(kOp, tensors[i],
                                  has_holes ? OptionalTensor(tensors[count]) : std::nullopt, own,
                                  values.device(), tensors.size() > count + 1)};
    std::ranges::copy(valid.tensors(), std::back_inserter(vectors));
  }
  const Structure structure = Structure::from(form, vectors, rows);
  if (structure.box) {
    const SymInt cells = Box::of(structure.box->sides())->cells()->row_count();
    TORCH_CHECK(cells == rows, kOp, ": the offsets make ", cells, " cells, but the values hold ",
                rows);
  }
  if (form.batch.is_uniform()) {
    TORCH_CHECK(structure.dim == 1 && tensors.size() == 1, kOp,
                ": a tensor that shows no ragged dim must have offsets alone, for dim 1, but got ",
                tensors.size(), " vectors and dim ", structure.dim);
    structure.raggedness->require_length(kOp, 1, "the tensor shows no ragged dim");
  }
  return wrap({values, structure});
}

SymInt batch_size_in(std::string_view op, SymIntArrayRef sizes, const RaggednessPtr& candidate) {
  const auto found = std::ranges::find_if(sizes, is_ragged);
  TORCH_CHECK(found != sizes.end(), op, ": expected a ragged size, but got sizes ", sizes);
  return raggedness_of(*found, candidate)->batch();
}

Shape parse_shape(std::string_view op, SymIntArrayRef seen, BatchPosition position,
                  const RaggednessPtr& candidate) {
  const SymInt batch = batch_size_in(op, seen, candidate);
  const SymShape sizes = position.stored(seen, batch);
  TORCH_CHECK(!is_ragged(sizes[0]) && expect(sizes[0].sym_eq(batch)), op,
              ": expected the batch size, ", batch, ", in dim ", position.dim(), ", but got sizes ",
              seen);
  Structure structure = structure_with(sizes, candidate);
  structure.batch = position;
  return {structure, values_shape(sizes, structure)};
}

Shape parse_strided_shape(std::string_view op, SymIntArrayRef seen, std::vector<SymInt>& strides,
                          const Structure& like) {
  TORCH_CHECK_NOT_IMPLEMENTED(
      like.batch.dim() < std::ssize(seen) && seen.size() == strides.size(), op,
      ": expected a stride for each size and room for the batch dim, but got sizes ", seen);
  const SymShape sizes = like.batch.stored(seen, 0);
  const SymShape steps = like.batch.stored(strides, 0);
  TORCH_CHECK_NOT_IMPLEMENTED(
      like.ragged_dims().back() < std::ssize(sizes) && is_ragged(sizes[like.dim]), op,
      ": with a ragged size, only the tensor's own ragged dims are supported, but got sizes ",
      seen);
  strides.assign(steps.begin() + 1, steps.end());
  Structure structure = like;
  if (like.has_one_ragged_dim()) {
    structure.raggedness = raggedness_of(sizes[like.dim], like.raggedness);
  }
  return {structure, values_shape(sizes, structure)};
}

} // namespace jagged
