// Facts about a tensor, its parts, and copies of it.
#include "core/tensor/construct.h"
#include "core/tensor/levels.h"
#include "ops/aten/engine/align.h"
#include "ops/aten/helpers/along.h"
#include "ops/aten/helpers/broadcast.h"
#include "ops/aten/lists/rules.h"
#include "ops/jagged/padded.h"

namespace jagged {
namespace {

// As many rows as x really has, for an op that does not read them.
Jagged blank(const Tensor& x) {
  const Structure packed = structure_of(x).packed();
  const Tensor& values = impl_of(x).values();
  return {structure_of(x).raggedness->has_holes()
              ? values.narrow_symint(packed.dim - 1, 0, packed.raggedness->row_count())
              : values,
          packed};
}

// Whether the call asks for channels last. The op then runs with the channels moved to the end.
bool wants_channels_last(Call& call) {
  const auto format = call.get<at::MemoryFormat>("memory_format");
  if (!format || rank_for(*format) == 0) {
    return false;
  }
  const Tensor x = call.tensor();
  TORCH_CHECK(
      x.dim() == rank_for(*format) && (position_of(x).is_first() || position_of(x).is_hidden()),
      call.name(), ": memory format ", *format, " needs ", rank_for(*format),
      " dims with the batch first, but got shape ", x.sym_sizes());
  call["memory_format"] = at::MemoryFormat::Contiguous;
  return true;
}

// A result like x, from the op on its values. The layout stays jagged and the lengths follow the
// device.
template <Jagged (*kInput)(const Tensor&)>
Results like(Call& call) {
  const Tensor self = call.tensor();
  Jagged x = kInput(self);
  if (IValue* layout = call.find("layout")) {
    const auto wanted = layout->toOptional<at::Layout>().value_or(at::kJagged);
    TORCH_CHECK_NOT_IMPLEMENTED(wanted == at::kJagged || wanted == at::kStrided, call.name(),
                                ": a jagged tensor cannot take layout ", wanted);
    *layout = IValue();
  }
  const int64_t own = x.structure.batch.hidden_dims();
  const bool moves_channels = wants_channels_last(call);
  const int64_t from = moves_channels ? own : 0, to = moves_channels ? x.values.dim() - 1 : 0;
  call[0] = move_dim(std::exchange(x.values, {}), from, to);
  return call.finish().map([&](const Tensor& made) {
    const Tensor values = move_dim(made, to, from);
    const bool moved = values.device() != x.raggedness().device();
    return wrap({values, moved ? x.structure.map(
                                     [&](const RaggednessPtr& r) { return r->to(values.device()); })
                               : x.structure});
  });
}

Results contiguous(Call& call) {
  const Tensor self = call.tensor();
  if (self.is_contiguous_or_false(call[1].toMemoryFormat())) {
    return self;
  }
  if (call[1].toMemoryFormat() != at::MemoryFormat::Contiguous) {
    return self.clone(call[1].toMemoryFormat());
  }
  Jagged x = unwrap(self);
  x.values = impl_of(self).origin() && shares_memory(x.values, self)
                 ? x.values.clone(at::MemoryFormat::Contiguous)
                 : x.values.contiguous();
  return wrap(x);
}

Results to_other(Call& call) {
  const Tensor other = call.tensor(1);
  return call.tensor().to(other.device(), other.scalar_type(),
                          call.get<bool>("non_blocking").value_or(false),
                          call.get<bool>("copy").value_or(false));
}

Results detach(Call& call) {
  const JaggedImpl& x = impl_of(call[0].toTensor());
  Tensor result = x.detached(x.version_counter());
  if (is_wrapper(x.values())) { // which has more levels of history
    const OriginPtr origin = x.origin();
    result = wrap({x.values().detach(), x.structure()});
    impl_of(result).set_origin(origin);
  }
  return result;
}

Results detach_(Call& call) {
  const Tensor x = call.tensor();
  TORCH_CHECK(!x.is_view(), "detach_: a view cannot be detached in place. Use detach()");
  TORCH_CHECK(
      !is_wrapper(impl_of(x).values()) && !x._fw_grad(0).defined(),
      "detach_: a dual tensor, or one of torch.func, cannot be detached in place. Use detach()");
  torch::autograd::impl::set_gradient_edge(x, {});
  x.set_requires_grad(false);
  return x;
}

Results ask_values(Call& call) {
  if (IValue* layout = call.find("layout")) {
    *layout = IValue();
  }
  return call.on(impl_of(call.tensor()).values());
}

// The offsets are in device memory too.
Results record_stream(Call& call) {
  const Structure& structure = structure_of(call.tensor());
  for (const Tensor& vector : structure.tensors()) {
    call.on(vector);
  }
  call.on(structure.raggedness->offsets()); // in a box, those of the cells
  return ask_values(call);
}

Results values(Call& call) {
  const Tensor x = call.tensor();
  if (has_levels(x)) {
    const int64_t dim = structure_of(x).first().dim;
    return with_batch(rows_as_batch(x, dim).squeeze(dim), BatchPosition::at(dim - 1));
  }
  const Tensor stored =
      structure_of(x).raggedness->is_slice() ? unwrap(x).values : exposed_values(x);
  Dims ones;
  std::ranges::transform(structure_of(x).minor_dims, std::back_inserter(ones),
                         [](int64_t d) { return d - 1; });
  return ones.empty() ? stored : stored.squeeze(ones);
}

// What divides the tensor's values() into its sequences.
RaggednessPtr division_of(const Call& call) {
  const Structure& structure = structure_of(call.tensor());
  return structure.has_levels() ? structure.first().lengths : structure.raggedness;
}

// Copies, so that nobody can change what the tensor was validated with.
Tensor handed_out(const Tensor& vector) {
  return is_opaque(vector) ? vector : vector.clone();
}

Results offsets(Call& call) {
  const RaggednessPtr own = division_of(call);
  return handed_out((own->is_slice() ? own->packed() : own)->offsets());
}

Results lengths(Call& call) {
  const Raggedness& raggedness = *division_of(call);
  return raggedness.has_holes() && !raggedness.is_slice() ? handed_out(raggedness.lengths())
                                                          : Tensor();
}

Results ragged_dim(Call& call) {
  return Results::of(structure_of(call.tensor()).first().dim);
}

// torch.nested carries a length as the size of an empty tensor.
template <int64_t Raggedness::Facts::* kLength>
Results extreme_length(Call& call) {
  const Raggedness::Facts& facts = division_of(call)->facts();
  return at::empty({facts.*kLength, 0});
}

// Autograd compares only the shapes of these; lengths are compared when a gradient is unwrapped.
Results size_token(Call& call) {
  const Tensor& offsets = structure_of(call.tensor()).raggedness->offsets();
  return is_opaque(offsets) ? offsets.new_empty({0}) : new_host_vector(0);
}

Results view_from_jagged(Call& call) {
  return from_values(call.tensor(), call.tensor("offsets"), call.get<Tensor>("lengths"),
                     call["ragged_idx"].toInt(), std::nullopt, std::nullopt);
}

Results from_padded(Call& call) {
  const int64_t dim = call["ragged_idx"].toInt();
  const Tensor offsets = call.tensor("offsets");
  const Tensor rows =
      prim::from_padded(move_dim(call.tensor(), dim, 1), offsets, call.get<SymInt>("sum_S"));
  return from_values(move_dim(rows, 0, dim - 1), offsets, std::nullopt, dim, std::nullopt,
                     std::nullopt);
}

Results to_padded(Call& call) {
  const Tensor self = call.tensor();
  const IValue& given = call["output_size"];
  SymShape sizes = given.isNone() ? SymShape() : concat({}, given.toSymIntVector());
  TORCH_CHECK(sizes.empty() || std::ssize(sizes) == self.dim(),
              "to_padded_tensor: output_size must have the tensor's ", self.dim(),
              " dims, but got ", SymIntArrayRef(sizes));
  // A padded tensor is a batch, so a hidden batch dim takes the place of dim 0.
  const BatchPosition position = has_hidden_batch(self) ? kFirst : position_of(self);
  TORCH_CHECK(self.dim() > 0, "to_padded_tensor: expected a dim for the batch, but got 0 dims");
  Tensor x =
      Alignment("to_padded_tensor", self.dim(), position, structure_of(self).raggedness->batch())
          .operand(self);
  sizes = sizes.empty() ? sizes : position.stored(sizes, 0);
  const at::Scalar fill = call["padding"].toDouble();
  while (is_jagged(x)) {
    const int64_t dim = structure_of(x).last_dim();
    const Along along(x, dim);
    x = along.wrap_fixed(prim::to_padded(along.rows(), along.offsets(),
                                         sizes.empty() ? along.lengths()->longest() : sizes[dim],
                                         fill));
  }
  SymShape extra;
  for (int64_t d = std::ssize(sizes) - 1; d >= 0; --d) {
    TORCH_CHECK(expect(sizes[d].sym_ge(x.sym_size(d))),
                "to_padded_tensor: output_size must hold the whole tensor, but it is ", sizes[d],
                " in dim ", d, ", which has size ", x.sym_size(d));
    extra.append({0, sizes[d] - x.sym_size(d)});
  }
  const bool fits =
      std::ranges::all_of(extra, [](const SymInt& size) { return known_equal(size, 0); });
  return with_batch_at(fits ? x : at::constant_pad_nd_symint(x, extra, fill), position)
      .contiguous();
}

Results scalar(Call& call) {
  const Tensor x = call.tensor();
  if (!has_hidden_batch(x)) {
    return call.on(unwrap(x).values);
  }
  const Tensor each = batch_first(x).reshape_symint({structure_of(x).raggedness->batch(), 1});
  const Tensor first = each.narrow(0, 0, 1);
  require(
      (each == first).logical_or(each.isnan().logical_and(first.isnan())),
      c10::str(call.name(),
               ": the tensor was made from a ragged size, and has a value for each sequence. To "
               "be one number these must agree, but sequence {} differs from sequence 0"));
  return call.on(first);
}

const RuleTable kRules(
    "Copies and factories",
    {
        {"_to_copy _pin_memory clone", like<unwrap>, "D", kOnValues},
        {"empty_like full_like ones_like rand_like randint_like randn_like zeros_like", like<blank>,
         "D", kOnValues},
        {"contiguous", contiguous, "D", kOnValues},
        {"to.other type_as",
         to_other,
         "C",
         {.handling = Handling::Composite, .templates = "other"}},
        {"to pin_memory chalf resolve_conj resolve_neg "
         "_autocast_to_full_precision _autocast_to_reduced_precision",
         decompose, "C", kComposite},
        {"to_padded_tensor nested_to_padded_tensor", to_padded, "K", kOwn.with(lists::to_padded)},
        {"_nested_from_padded_tensor", from_padded, "K", kOwn},
        {"_nested_view_from_jagged", view_from_jagged, "V", kLayout},
        {"detach", detach, "V", kLayout},
        {"detach_", detach_, "V", kLayout},
        {"values _nested_get_values", values, "V", kLayout},
    });

const RuleTable kFacts(
    "Facts",
    {
        {"dim numel size stride storage_offset sym_numel sym_size sym_stride "
         "sym_storage_offset is_contiguous sym_is_contiguous get_device "
         "is_complex is_conj is_floating_point is_inference is_leaf is_neg is_signed "
         "is_distributed _is_zerotensor result_type "
         "_has_compatible_shallow_copy_type output_nr _version retains_grad",
         decompose, "C", kQuery},
        {"data set_data requires_grad_ retain_grad _backward", decompose, "C", kComposite},
        {"is_pinned _assert_tensor_metadata", ask_values, "D", kQuery},
        {"record_stream", record_stream, "D", kQuery},
        {"item _local_scalar_dense is_nonzero", scalar, "D", kOnValues},
        {"_nested_get_offsets", offsets, "D", kOnValues},
        {"_nested_get_lengths", lengths, "D", kOnValues},
        {"_nested_get_ragged_idx", ragged_dim, "D", kOnValues},
        {"_nested_get_max_seqlen", extreme_length<&Raggedness::Facts::longest>, "D", kQuery},
        {"_nested_get_min_seqlen", extreme_length<&Raggedness::Facts::shortest>, "D", kQuery},
        {"_nested_get_jagged_dummy", detach, "V", kLayout},
        {"_nested_tensor_size", size_token, "D", kQuery},
    });

} // namespace
} // namespace jagged
