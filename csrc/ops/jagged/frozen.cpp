#include "ops/jagged/frozen.h"

#include "core/tensor/wrap.h"
#include "core/tracing/untraced_op.h"
#include "kernels/cpu/linear.h"
#include "ops/jagged/define.h"
#include "ops/jagged/recycling.h"

namespace jagged {
namespace {

namespace cpu = kernels::cpu;
using Optionals = c10::List<OptionalTensor>;

constexpr const char* kOp = "freeze";

cpu::Activation activation_named(std::string_view name) {
  constexpr std::array<std::string_view, 5> kNames{"none", "relu", "gelu", "gelu_tanh", "silu"};
  const auto found = std::ranges::find(kNames, name);
  TORCH_CHECK_VALUE(found != kNames.end(), kOp,
                    ": activation must be none, relu, gelu, gelu_tanh or silu, but got ", name);
  return static_cast<cpu::Activation>(found - kNames.begin());
}

cpu::WeightType weight_type(const Tensor& weights) {
  const at::ScalarType type = weights.scalar_type();
  TORCH_CHECK_TYPE(type == at::kFloat || type == at::kBFloat16 || type == at::kChar, kOp,
                   ": packed weights must be float32, bfloat16 or int8, but got ", type);
  return type == at::kFloat  ? cpu::WeightType::Float32
         : type == at::kChar ? cpu::WeightType::Int8
                             : cpu::WeightType::BFloat16;
}

void check_floats(const char* name, const OptionalTensor& given, const Tensor& x,
                  c10::SymIntArrayRef shape) {
  TORCH_CHECK(!given || (given->device() == x.device() && given->scalar_type() == at::kFloat &&
                         given->sym_sizes() == shape && given->is_contiguous()),
              kOp, ": ", name, " must be contiguous float32 of shape ", shape, " on ", x.device(),
              ", but got ", given->scalar_type(), " of shape ", given->sym_sizes(), " on ",
              given->device());
}

struct Layer {
  Tensor weights;
  OptionalTensor scales, bias;
  int64_t columns;

  void check(const Tensor& x, at::ScalarType type) const {
    const int64_t in_word = 4 / static_cast<int64_t>(weights.itemsize());
    const int64_t group = in_word * cpu::kPanel;
    const SymShape shape{(columns + cpu::kPanelPair - 1) / cpu::kPanelPair * 2,
                         (x.sym_size(-1) + group - 1) / group, cpu::kPanel, cpu::kPanel, in_word};
    TORCH_CHECK(columns > 0 && weights.device() == x.device() && weights.is_contiguous() &&
                    weights.scalar_type() == type && weights.sym_sizes().equals(shape),
                kOp, ": expected packed weights of shape ", c10::SymIntArrayRef(shape), " on ",
                x.device(), ", but got ", weights.sym_sizes(), " on ", weights.device());
    TORCH_CHECK(type != at::kChar || scales, kOp, ": int8 weights need scales, but got none");
    check_floats("scales", scales, x, {2, columns});
    check_floats("bias", bias, x, {columns});
  }

  // What the kernel computes, from ATen ops.
  Tensor product(const Tensor& x) const {
    const Tensor panels = weights.permute({0, 3, 1, 4, 2}).flatten(2).flatten(0, 1);
    const Tensor matrix = panels.narrow(0, 0, columns).narrow_symint(1, 0, x.sym_size(-1));
    Tensor y;
    if (weights.scalar_type() == at::kChar) {
      const Tensor step = x.amax(-1, true).clamp_min(0) / 254 - x.amin(-1, true).clamp_max(0) / 254;
      const Tensor steps = (x / step).masked_fill(step <= 1e-30, 0).round();
      y = at::linear(steps, matrix.to(at::kFloat)) * step * (*scales)[0];
    } else {
      y = at::linear(x.to(weights.scalar_type()).to(at::kFloat), matrix.to(at::kFloat));
    }
    return bias ? y + *bias : y;
  }
};

Tensor activated(const Tensor& x, cpu::Activation kind) {
  switch (kind) {
    case cpu::Activation::Relu:
      return x.relu();
    case cpu::Activation::Gelu:
      return at::gelu(x);
    case cpu::Activation::GeluTanh:
      return at::gelu(x, "tanh");
    case cpu::Activation::Silu:
      return at::silu(x);
    default:
      return x;
  }
}

const float* floats(const OptionalTensor& given) {
  return given ? given->const_data_ptr<float>() : nullptr;
}

std::vector<Tensor> packed_linear(const Backend& backend, const Tensor& x, at::TensorList weights,
                                  Optionals scales, Optionals biases, at::IntArrayRef columns,
                                  std::string_view activation, OptionalTensor residual) {
  const size_t count = weights.size();
  TORCH_CHECK(count > 0 && scales.size() == count && biases.size() == count &&
                  columns.size() == count && (count == 1 || !residual),
              kOp, ": expected one entry in each list for each layer, and a residual only for a ",
              "single layer, but got ", count, " weights");
  TORCH_CHECK_TYPE(x.scalar_type() == at::kFloat || x.scalar_type() == at::kBFloat16, kOp,
                   ": a frozen layer takes float32 or bfloat16, but got ", x.scalar_type());
  TORCH_CHECK(x.dim() > 0, kOp, ": a linear layer needs at least one dim, but got a scalar");
  const cpu::WeightType type = weight_type(weights[0]);
  const cpu::Activation kind = activation_named(activation);
  // A sum of int8 products must fit in 32 bits.
  TORCH_CHECK(x.sym_size(-1) > 0 && (type != cpu::WeightType::Int8 || x.sym_size(-1) <= 65536), kOp,
              ": expected 1 or more features, and at most 65536 in int8, but got ", x.sym_size(-1));
  const bool has_kernel = backend.kernels != nullptr && x.is_cpu();
  const Tensor rows = cast(x, at::kFloat).contiguous();
  residual = residual ? OptionalTensor(cast(*residual, at::kFloat).contiguous()) : std::nullopt;
  SymShape shape(x.sym_sizes().begin(), x.sym_sizes().end());
  std::vector<Tensor> results;
  std::vector<cpu::Projection> projections;
  for (size_t i = 0; i < count; ++i) {
    const Layer layer{weights[i], scales.get(i), biases.get(i), columns[i]};
    layer.check(x, weights[0].scalar_type());
    shape.back() = layer.columns;
    check_floats("residual", residual, x, shape);
    if (has_kernel) {
      results.push_back(new_recycled(rows, shape));
      projections.push_back({layer.columns, layer.weights.const_data_ptr(), floats(layer.scales),
                             floats(layer.bias), results[i].data_ptr<float>()});
    } else {
      const Tensor y = activated(layer.product(rows), kind);
      results.push_back(residual ? y + *residual : y);
    }
  }
  if (has_kernel) {
    const int64_t depth = x.size(-1);
    cpu::linear_kernels().linear({type, x.numel() / depth, depth, rows.const_data_ptr<float>(),
                                  depth, projections, kind, floats(residual)});
  }
  for (Tensor& result : results) {
    result = cast(result, x.scalar_type());
  }
  return results;
}

constinit const prim::Primitive<std::vector<Tensor>(prim::In, at::TensorList, Optionals, Optionals,
                                                    at::IntArrayRef, std::string_view,
                                                    OptionalTensor)>
    kDense{"_packed_linear"};

// Takes jagged or dense input. A residual that the kernel cannot take is added afterwards.
std::vector<Tensor> frozen_linear(const Tensor& x, at::TensorList weights, const Optionals& scales,
                                  const Optionals& biases, at::IntArrayRef columns, int64_t depth,
                                  std::string_view activation, const OptionalTensor& residual) {
  const bool jagged = is_jagged(x);
  TORCH_CHECK(x.dim() > 0 && (!jagged || structure_of(x).ends_in_regular(1, x.dim())) &&
                  x.sym_size(-1) == depth,
              kOp, ": this layer takes ", depth, " features, but got shape ", x.sym_sizes());
  TORCH_CHECK(!records_gradient(x) && !(residual && records_gradient(*residual)), kOp,
              ": a frozen layer has no gradient, but its input requires one");
  refuse_tangent(kOp, x);
  const Jagged input = jagged ? unwrap(x) : Jagged{x};
  OptionalTensor fused;
  if (residual && columns.size() == 1 && is_jagged(*residual) == jagged &&
      residual->scalar_type() == x.scalar_type() && residual->dim() == x.dim() &&
      residual->device() == x.device()) {
    const Jagged other = jagged ? unwrap(*residual) : Jagged{*residual};
    const auto front = [](const Tensor& t) { return t.sym_sizes().slice(0, t.dim() - 1); };
    if (residual->sym_size(-1) == columns[0] && front(*residual) == front(x) &&
        (!jagged || (!input.structure.matrix && input.structure.batch.is_first() &&
                     other.structure.batch.is_first()))) {
      fused = other.values;
    }
  }
  std::vector<Tensor> results =
      kDense(input.values, weights, scales, biases, columns, activation, fused);
  for (Tensor& result : results) {
    result = jagged ? wrap({result, input.structure}) : result;
    result = residual && !fused ? result + *residual : result;
  }
  return results;
}

} // namespace

std::vector<Definition> frozen_primitives() {
  return {define(kDense,
                 "(Tensor x, Tensor[] weights, Tensor?[] scales, Tensor?[] biases, int[] columns, "
                 "str activation, Tensor? residual) -> Tensor[]",
                 packed_linear)};
}

TORCH_LIBRARY_FRAGMENT(jagged, m) {
  define_like_rule(m,
                   "_frozen_linear(Tensor x, Tensor[] weights, Tensor?[] scales, Tensor?[] biases, "
                   "int[] columns, int depth, str activation, Tensor? residual) -> Tensor[]",
                   frozen_linear);
}

} // namespace jagged
