// Normalisation layers.
#include "ops/aten/helpers/along.h"
#include "ops/aten/helpers/windows.h"
#include "ops/aten/lists/rules.h"
#include "ops/jagged/norm.h"
#include "ops/jagged/recycling.h"

namespace jagged {
namespace {

// Normalises dims `first` on, the ragged one among them, in each sequence.
Tensor normalised(std::string_view op, const Tensor& self, int64_t first, const prim::Norm& norm,
                  double eps) {
  const Jagged x = unwrap(self);
  const int64_t earliest = x.structure.ragged_dims()[0];
  TORCH_CHECK_NOT_IMPLEMENTED(first > 0 && earliest >= first, op,
                              ": the normalised dims must hold every ragged dim or none, and not "
                              "the batch, but begin at dim ",
                              first, " of shape ", self.sym_sizes());
  // Dims that stay apart, such as heads or groups, become more sequences.
  const Tensor ordered = move_dim(x.values, x.dim() - 1, first - 1);
  const Tensor offsets =
      first == 1
          ? x.offsets()
          : x.raggedness().tiled(product(ordered.sym_sizes().slice(0, first - 1)))->offsets();
  const Tensor result = norm(ordered.flatten(0, first - 1), offsets, eps);
  return wrap({move_dim(first == 1 ? result : result.view_as(ordered), first - 1, x.dim() - 1),
               x.structure});
}

Tensor affine(Call& call, Tensor x, c10::function_ref<Tensor(const Tensor&)> shaped) {
  const at::ScalarType dtype = x.scalar_type();
  const Tensor weight = call.tensor("weight"), bias = call.tensor("bias");
  const auto may_overwrite = [&](const Tensor& operand) {
    return !at::GradMode::is_enabled() && !is_opaque(operand) && !is_jagged(operand) &&
           !is_wrapper(operand) && operand.scalar_type() == dtype && operand.dim() == 1;
  };
  if (weight.defined()) {
    x = may_overwrite(weight) ? x.mul_(shaped(weight)) : x * shaped(weight);
  }
  if (bias.defined()) {
    x = may_overwrite(bias) ? x.add_(shaped(bias)) : x + shaped(bias);
  }
  return cast(x, dtype);
}

template <const prim::Norm& kNorm>
Results layer_norm(Call& call) {
  const Tensor x = call.tensor();
  const int64_t first = x.dim() - std::ssize(call[1].toListRef());
  if (is_jagged(x) && structure_of(x).ends_in_regular(x.dim() - first, x.dim())) {
    return on_values(call);
  }
  const std::vector<SymInt> shape = call[1].toSymIntVector();
  TORCH_CHECK(first >= 0 && same_sizes(x.sym_sizes().slice(first), shape), call.name(),
              ": normalized_shape must be the last sizes of shape ", x.sym_sizes(), ", but got ",
              SymIntArrayRef(shape));
  const double tiny = x.scalar_type() == at::kDouble ? std::numeric_limits<double>::epsilon()
                                                     : std::numeric_limits<float>::epsilon();
  const Tensor result =
      normalised(call.name(), x, first, kNorm, call.get<double>("eps").value_or(tiny));
  return affine(call, result, [](const Tensor& parameter) { return parameter; });
}

Results native_layer_norm(Call& call) {
  return on_values(call, std::ssize(call["normalized_shape"].toListRef()));
}

// The gradients as an op, as torch.nested offers them.
Results native_layer_norm_backward(Call& call) {
  const Structure structure = structure_of(call.tensor(1)).packed();
  call.map_tensors([&](const Tensor& tensor) {
    return is_jagged(tensor) ? values_as(call.name(), unwrap(tensor), structure) : tensor;
  });
  Results results = call.finish();
  results[0] = results.tensor().defined() ? wrap({results.tensor(), structure}) : Tensor();
  return results;
}

// Runs kRule, or the dense op if dim 1 was the only ragged one.
template <RuleFunction kRule>
Results with_channels(Call& call) {
  TORCH_CHECK(is_jagged(call[0]), call.name(), ": only the input may be jagged, but it is dense");
  call[0] = with_regular_channels(call, call.tensor());
  return is_jagged(call[0]) ? kRule(call) : call.finish();
}

// A norm of each sequence alone may have another number of channels for each. It then falls back.
template <RuleFunction kRule>
Results with_own_channels(Call& call) {
  if (is_jagged(call[0]) && structure_of(call.tensor()).is_ragged(1)) {
    const Raggedness& channels = *structure_of(call.tensor()).along(1);
    TORCH_CHECK_NOT_IMPLEMENTED(
        channels.opaque() || channels.known_uniform(channels.facts().longest), call.name(),
        ": dim 1 must hold the channels, as in (batch, channels, j), but got shape ",
        call.tensor().sym_sizes());
  }
  return with_channels<kRule>(call);
}

// Whether the channels lie side by side, as a convolution leaves them, and no graph is recorded.
bool suits_columns(Call& call, const Tensor& x) {
  bool is_plain = x.dim() == 3 && x.is_cpu() && !is_in_transform();
  call.for_each_tensor([&](const Tensor& each) {
    is_plain = is_plain && each.scalar_type() == at::kFloat && !may_be_differentiated(each);
  });
  const Tensor& values = impl_of(x).values();
  return is_plain && !is_opaque(values) && values.dim() == 2 && values.stride(0) == 1 &&
         values.numel() > (int64_t{1} << 17) * x.sym_size(0);
}

// The norm's kernel would need such an input transposed. Each sequence is large, and fits a cache
// better than the batch does.
Tensor normalised_columns(const Jagged& x, int64_t groups, double eps) {
  const Tensor rows = x.rows().unflatten(1, {groups, -1});
  const Tensor result = new_recycled(rows, rows.sym_sizes());
  const Tensor offsets = x.offsets().contiguous();
  const auto starts = numbers(offsets);
  for (size_t i = 0; i + 1 < starts.size(); ++i) {
    const Tensor own = rows.slice(0, starts[i], starts[i + 1]);
    Tensor out = result.slice(0, starts[i], starts[i + 1]);
    at::sub_out(out, own, own.mean(at::IntArrayRef{0, 2}, true));
    out.mul_(out.square().mean(at::IntArrayRef{0, 2}, true).add_(eps).rsqrt_());
  }
  return wrap(Jagged::from_rows(result.flatten(1), x.structure));
}

Tensor by_groups(Call& call, const Tensor& x, const SymInt& groups) {
  TORCH_CHECK(groups > 0 && x.sym_size(1) % groups == 0, call.name(),
              ": the groups must divide the channels, but got ", groups, " and ", x.sym_size(1));
  const Tensor grouped = x.unflatten_symint(1, {groups, x.sym_size(1) / groups});
  const double eps = call["eps"].toDouble();
  const Tensor result =
      suits_columns(call, x)
          ? normalised_columns(unwrap(x), groups.expect_int(), eps)
          : normalised(call.name(), grouped, 2, prim::layer_norm, eps).flatten(1, 2);
  return affine(call, result, [&](const Tensor& parameter) {
    TORCH_CHECK(parameter.dim() == 1 && parameter.sym_size(0) == x.sym_size(1), call.name(),
                ": weight and bias must have one element for each of ", x.sym_size(1),
                " channels, but got shape ", parameter.sym_sizes());
    return as_column(parameter, x.dim() - 1);
  });
}

Results group_norm(Call& call) {
  return by_groups(call, call.tensor(), call["num_groups"].toSymInt());
}

// The statistics are of all the real rows, which are one batch of the dense op.
Results batch_norm(Call& call) {
  const Jagged x = unwrap(call.tensor());
  TORCH_CHECK_VALUE(
      !call.get<bool>("training").value_or(true) ||
          !known_equal(x.values.sym_numel(), x.values.sym_size(0)) || x.values.sym_size(0) == 0,
      "batch_norm: expected more than 1 value per channel when training, but got shape ",
      call.tensor().sym_sizes());
  // Either way the dense op reads the values as they lie.
  const bool as_stored = x.values.is_contiguous_or_false();
  // The dense backward pass misreads some gradients of shape (1, channels, cells, 1).
  Results results = call.on(as_stored ? x.values.flatten(1).unsqueeze(0) : x.cells());
  const Tensor first = results.tensor();
  results[0] = as_stored ? wrap({first.view_symint(x.values.sym_sizes()), x.structure})
                         : wrap(Jagged::from_cells(first, x.structure));
  return results;
}

Results instance_norm(Call& call) {
  const Tensor x = call.tensor();
  const Tensor running_mean = call.tensor("running_mean");
  const Tensor running_var = call.tensor("running_var");
  const double momentum = call["momentum"].toDouble();
  if (!call["use_input_stats"].toBool()) {
    return at::batch_norm(x, call.tensor("weight"), call.tensor("bias"), running_mean, running_var,
                          false, momentum, call["eps"].toDouble(), call["cudnn_enabled"].toBool());
  }
  const Tensor result = by_groups(call, x, x.sym_size(1));
  if (running_mean.defined() && running_var.defined()) {
    const at::NoGradGuard no_grad;
    const auto [variance, mean] = at::var_mean(x.flatten(2), 2);
    running_mean.lerp_(cast(mean.mean(0), running_mean.scalar_type()), momentum);
    running_var.lerp_(cast(variance.mean(0), running_var.scalar_type()), momentum);
  }
  return result;
}

// Whole channels of a sequence are dropped together.
Results feature_dropout(Call& call) {
  const Tensor x = call.tensor();
  if (structure_of(x).is_ragged(1)) {
    const Jagged rows = unwrap(x);
    return wrap({call.on(rows.values.unsqueeze(0)).tensor().squeeze(0), rows.structure});
  }
  SymShape shape(x.dim(), SymInt(1));
  std::ranges::copy(x.sym_sizes().slice(0, 2), shape.begin());
  return x * call.on(x.new_ones_symint(shape)).tensor();
}

// Along the batch dim, each sequence is one of the parts whose norm is limited.
Results renorm(Call& call) {
  const Tensor x = call.tensor();
  Dims others(x.dim());
  std::iota(others.begin(), others.end(), 0);
  const int64_t dim = call.dim(x.dim());
  TORCH_CHECK_NOT_IMPLEMENTED(dim == 0, "renorm: only dim 0 is supported, but got ", dim);
  const at::Scalar power = call["p"].toScalar();
  const double limit = call["maxnorm"].toScalar().toDouble();
  TORCH_CHECK(power.toDouble() > 0 && limit >= 0,
              "renorm: p must be positive and maxnorm not negative, but got ", power, " and ",
              limit);
  const Tensor norms = at::linalg_vector_norm(x, power, at::IntArrayRef(others).slice(1), true);
  return x * at::where(norms > limit, (norms + 1e-7).reciprocal() * limit, 1);
}

Results cosine_similarity(Call& call) {
  const std::vector<Tensor> both = at::broadcast_tensors({call.tensor(), call.tensor(1)});
  const int64_t dim = call.dim(both[0].dim());
  const auto unit = [&](const Tensor& x) {
    return x / at::linalg_vector_norm(x, 2, dim, true).clamp_min(call["eps"].toDouble());
  };
  return (unit(both[0]) * unit(both[1])).sum(dim);
}

constexpr Facts kOnLastDims{.handling = Handling::Aligned,
                            .weights = "weight bias",
                            .last_dims = [](Call& call) -> int64_t {
                              return std::ssize(call["normalized_shape"].toListRef());
                            }};

const RuleTable kRules(
    "Normalisation",
    {
        {"layer_norm", layer_norm<prim::layer_norm>, "-KD", kOnLastDims},
        {"rms_norm", layer_norm<prim::rms_norm>, "-KD", kOnLastDims},
        {"native_layer_norm", native_layer_norm, "--D", kOnLastDims},
        {"native_layer_norm_backward", native_layer_norm_backward, "--D", kAcrossBatch},
        {"group_norm", with_own_channels<group_norm>, "K", kLayer},
        {"instance_norm", with_own_channels<instance_norm>, "K", kLayer},
        {"batch_norm native_batch_norm _native_batch_norm_legit _batch_norm_with_update",
         with_channels<batch_norm>, "D", kAcrossBatch.with(lists::batch_norm)},
        {"feature_dropout", feature_dropout, "C", kLayer},
        {"renorm", renorm, "C--", kAcrossBatch},
        {"cosine_similarity", cosine_similarity, "CCC", kComposite},
        {"pairwise_distance", decompose, "C", kComposite},
    });

} // namespace
} // namespace jagged
