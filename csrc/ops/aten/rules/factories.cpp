// Tensors made from sizes, some of them ragged.
#include "core/tensor/construct.h"
#include "core/tensor/levels.h"
#include "core/tracing/untraced_op.h"
#include "ops/aten/engine/align.h"
#include "ops/aten/engine/rule.h"
#include "ops/aten/engine/undecided.h"

namespace jagged {
namespace {

// `model` is a tensor whose shape the sizes may have come from.
Shape guess_shape(std::string_view op, SymIntArrayRef sizes, const Tensor& model = {}) {
  if (outer_level_in(sizes)) {
    return parse_shape(op, sizes, kFirst);
  }
  const RaggednessPtr candidate = model.defined() ? structure_of(model).raggedness : nullptr;
  const bool alike =
      model.defined() && model.dim() == std::ssize(sizes) && !has_hidden_batch(model);
  const BatchPosition position = guess_position(
      sizes, batch_size_in(op, sizes, candidate), [](int64_t) { return true; },
      alike ? position_of(model).dim() : 0);
  return parse_shape(op, sizes, position, candidate);
}

// new_zeros and its kin are dense unless a size is ragged.
Results new_tensor(Call& call) {
  const std::vector<SymInt> sizes = call["size"].toSymIntVector();
  const Tensor self = call.tensor();
  call[0] = impl_of(self).values();
  call["layout"] = IValue();
  if (!any_ragged(sizes)) {
    return call.finish();
  }
  const Shape shape = guess_shape(call.name(), sizes, self);
  call["size"] = SymIntArrayRef(shape.values);
  return wrap({call.finish().tensor(), shape.structure});
}

// Autograd asks for this, with a tensor's own sizes and strides, to replay a view of it on a
// gradient.
Results new_empty_strided(Call& call) {
  const std::vector<SymInt> sizes = call["size"].toSymIntVector();
  std::vector<SymInt> strides = call["stride"].toSymIntVector();
  const Tensor self = call.tensor();
  call[0] = impl_of(self).values();
  call["layout"] = IValue();
  if (position_of(self).is_uniform() && self.sym_sizes() == SymIntArrayRef(sizes)) {
    const Tensor& values = impl_of(self).values();
    call["size"] = values.sym_sizes();
    SymInt extent = 1; // The strides are another tensor's, which may not fit in this one's rows.
    for (size_t d = 0; d < sizes.size(); ++d) {
      extent += (sizes[d] - 1).max(0) * strides[d];
    }
    call["stride"] = SymIntArrayRef(concat({extent}, strides));
    return wrap({call.finish().tensor(), structure_of(self)});
  }
  if (!any_ragged(sizes)) {
    return call.finish();
  }
  const Shape shape = parse_strided_shape(call.name(), sizes, strides, structure_of(self));
  call["size"] = SymIntArrayRef(shape.values);
  call["stride"] = SymIntArrayRef(strides);
  const Tensor values = call.finish().tensor();
  return wrap({shape.structure.raggedness->has_holes() ? values.zero_() : values, shape.structure});
}

// A tensor of these sizes that takes no memory, for the *_like ops.
Tensor shaped(SymIntArrayRef given) {
  const Computation make = [sizes = given.vec()](const torch::jit::Stack&) {
    const Shape shape = guess_shape("a ragged size", sizes);
    const Tensor element = at::empty({}, at::TensorOptions(shape.structure.raggedness->device()));
    return wrap({element.expand_symint(shape.values), shape.structure});
  };
  return with_either_reading({}, {}, make).tensor();
}

// A number for each row of a level, as an operand beside a tensor that has that level.
std::optional<Tensor> for_inner_lists(const Tensor& each, const Raggedness& groups,
                                      const Tensor& other) {
  const Axes axes = structure_of(other).axes();
  const auto is_level = [&](const Axis& axis) { return axis.lengths->known_same_lengths(groups); };
  const auto* level = std::ranges::find_if(axes, is_level);
  if (level == axes.end() || !position_of(other).is_first()) {
    return std::nullopt;
  }
  Tensor rows = new_batch_as_rows(as_column(each, other.dim()).clone(),
                                  {level->dim, level->lengths->packed()});
  for (size_t i = std::min<size_t>(level - axes.begin(), structure_of(other).outer.size()); i > 0;
       --i) {
    rows = new_batch_as_rows(rows, axes[i - 1]);
  }
  return rows;
}

// A ragged size as an operand beside `other`: each sequence's own number.
Tensor size_like(const Tensor& other, SymInt size) {
  const Tensor each = values_of(size).to(other.device());
  if (const RaggednessPtr groups = groups_of(size); groups && is_jagged(other)) {
    if (const std::optional<Tensor> rows = for_inner_lists(each, *groups, other)) {
      return *rows;
    }
  }
  const bool batch_is_first =
      Scope::current() == nullptr &&
      (is_jagged(other) ? position_of(other).is_first() && !is_in_doubt(other)
                        : other.dim() > 0 && known_equal(other.sym_size(0), each.sym_size(0)));
  if (!batch_is_first && Scope::current() == nullptr && !is_jagged(other) && other.dim() > 0 &&
      other.sym_size(0).maybe_as_int().value_or(1) > 1) {
    refuse_open_size("arithmetic with a ragged size", other.sym_size(0));
  }
  return batch_is_first ? as_column(each, other.dim())
                        : with_batch_at(as_column(each, other.dim() + 1), BatchPosition::hidden());
}

// Arithmetic on ragged sizes as an op, which torch.export can record.
SymInt size_arithmetic(SymInt a, int64_t code, SymInt b) {
  TORCH_CHECK(
      (is_ragged(a) || is_ragged(b)) && code >= 0 && code <= static_cast<int64_t>(Arithmetic::Max),
      "_size_arithmetic: expected a ragged size and a known operation, but got ", a, ", ", code,
      " and ", b);
  const HeldSize result = combine_sizes(a, static_cast<Arithmetic>(code), b);
  // The caller takes hold of it next. Never destroyed, since that could come after Python's end.
  thread_local auto& latest = *new RaggednessPtr();
  latest = result.holder;
  return result.size;
}

Tensor size_values(SymInt size) {
  TORCH_CHECK(is_ragged(size), "_size_values: expected a ragged size, but got ", size);
  return values_of(size).clone();
}

const RuleTable kRules("Copies and factories",
                       {
                           {"new_empty new_full new_ones new_zeros",
                            new_tensor,
                            "D",
                            {.handling = Handling::Values, .templates = "self"}},
                           {"new_empty_strided", new_empty_strided, "D", kOnValues},
                       });

} // namespace

// For calls with a ragged size and no jagged tensor, which no rule gets to see.
TORCH_LIBRARY_FRAGMENT(jagged, m) {
  define_like_rule(m, "_shaped(SymInt[] sizes) -> Tensor", shaped);
  define_like_rule(m, "_size_like(Tensor other, SymInt size) -> Tensor", size_like);
  define_like_rule(m, "_size_arithmetic(SymInt a, int code, SymInt b) -> SymInt", size_arithmetic);
  define_like_rule(m, "_size_values(SymInt size) -> Tensor", size_values);
}

} // namespace jagged
