#include "ops/aten/helpers/along.h"

#include "ops/aten/helpers/broadcast.h"

namespace jagged {

Along::Along(Structure structure, int64_t dim)
    : structure_(std::move(structure)),
      dim_(dim),
      segments_(structure_.box ? structure_.box->lines() : structure_.raggedness) {
  TORCH_INTERNAL_ASSERT(!structure_.has_levels());
}

Along::Along(const Jagged& given, int64_t dim) : dim_(dim) {
  const Jagged x = given.structure.box ? given.with_last(dim) : given;
  *this = Along(x.structure, dim);
  rows_ = x.cells();
}

Tensor Along::per_segment(const Tensor& per_sequence) const {
  return structure_.box ? structure_.box->leading()->cells()->spread(per_sequence) : per_sequence;
}

void Along::require_at_least(std::string_view op, const SymInt& length) const {
  if (structure_.box) {
    lengths()->require_at_least(op, length, Fault::Index);
  }
}

void Along::require_same_segments(std::string_view op, const Along& other) const {
  const Dims ours = structure_.stored_order(), theirs = other.structure_.stored_order();
  TORCH_CHECK(ours == theirs, op, ": operands must be ragged in the same dims, but got dims ",
              at::IntArrayRef(ours), " and ", at::IntArrayRef(theirs));
  for (const int64_t d : at::IntArrayRef(ours).slice(0, ours.size() - 1)) {
    structure_.along(d)->require_same_lengths(op, *other.structure_.along(d));
  }
}

Along Along::resized(const RaggednessPtr& given) const {
  const RaggednessPtr own = given->in_groups(lengths()->groups());
  if (!structure_.box) {
    return {structure_.with(own), dim_};
  }
  Axes axes = structure_.axes();
  axes.back().lengths = own;
  return {Structure::of(axes), dim_};
}

Tensor Along::wrap(const Tensor& rows) const {
  return jagged::wrap(Jagged::from_cells(rows, structure_));
}

Tensor Along::wrap_fixed(const Tensor& per_segment) const {
  if (!structure_.box) {
    return move_dim(per_segment, 1, dim_);
  }
  const Structure rest = structure_.leading();
  const int64_t before =
      std::ranges::count_if(rest.stored_order(), [&](int64_t d) { return d < dim_; });
  return jagged::wrap(Jagged::from_cells(move_dim(per_segment, 1, dim_ - before), rest));
}

Tensor Along::wrap_reduced(const Tensor& per_segment, bool keepdim) const {
  if (!structure_.box) {
    return keepdim ? per_segment.unsqueeze(dim_) : per_segment;
  }
  return keepdim ? wrap_fixed(per_segment.unsqueeze(1))
                 : jagged::wrap(
                       Jagged::from_cells(per_segment, structure_.leading().after_remove({dim_})));
}

Tensor gather_rows(const Tensor& rows, const Raggedness& segments, const Tensor& positions) {
  return rows.gather(0, positions + as_column(segments.spread(segments.starts()), rows.dim()));
}

Tensor gather_segments(const Tensor& rows, const Raggedness& segments, const Tensor& positions) {
  const Tensor index = positions + as_column(segments.starts(), positions.dim());
  return positions.dim() == rows.dim() ? rows.gather(0, index)
                                       : rows.gather(0, index.flatten(0, 1)).view_as(positions);
}

Results on_regular_dims(Call& call, const Jagged& x, at::IntArrayRef dims) {
  Dims shifted(dims.begin(), dims.end());
  for (int64_t& d : shifted) {
    --d;
  }
  IValue& argument = call["dim"];
  argument = argument.isList() ? IValue(at::IntArrayRef(shifted)) : IValue(shifted[0]);
  call[0] = x.values;
  return call.finish().map([&](const Tensor& values) {
    return wrap(
        {values, values.dim() == x.values.dim() ? x.structure : x.structure.after_remove(dims)});
  });
}

Results on_values(Call& call, int64_t trailing) {
  auto& arguments = call.arguments();
  const auto is_operand = [](const IValue& value) { return is_jagged(value); };
  TORCH_CHECK_NOT_IMPLEMENTED(std::ranges::count_if(arguments, is_operand) == 1, call.name(),
                              ": only one argument may be jagged");
  IValue& operand = *std::ranges::find_if(arguments, is_operand);
  Jagged x = unwrap(operand.toTensor());
  TORCH_CHECK_NOT_IMPLEMENTED(
      x.structure.ends_in_regular(trailing, operand.toTensor().dim()), call.name(), ": the last ",
      trailing, " dims must be regular, but got shape ", operand.toTensor().sym_sizes());
  operand = std::move(x.values);
  Results results = call.finish();
  for (IValue& result : results) {
    result = wrap({std::move(result).toTensor(), x.structure});
  }
  return results;
}

Results regular_dim(Call& call, const Tensor& x, int64_t dim) {
  return on_regular_dims(call, unwrap(x), {dim});
}

Results dispatch_dim(Call& call, DimHandler batch, DimHandler ragged, DimHandler regular) {
  const Tensor x = call.tensor();
  TORCH_CHECK_NOT_IMPLEMENTED(is_jagged(x), call.name(),
                              ": the first argument must be jagged when another is, but has shape ",
                              x.sym_sizes());
  const int64_t dim = call.dim(x.dim());
  const DimHandler handler = dim == 0 ? batch : structure_of(x).is_ragged(dim) ? ragged : regular;
  if (handler == nullptr) {
    refuse_dim(call, dim == 0                         ? "batch dim"
                     : structure_of(x).is_ragged(dim) ? "ragged dim"
                                                      : "regular dims");
  }
  return handler(call, x, dim);
}

} // namespace jagged
