#include "ops/jagged/frozen.h"

#include "core/tensor/wrap.h"
#include "core/tracing/untraced_op.h"
#include "ops/jagged/define.h"
#include "ops/jagged/linear.h"
#include "ops/jagged/packed_weights.h"
#include "ops/jagged/recycling.h"

namespace jagged {
namespace {

namespace cpu = kernels::cpu;
using prim::In;
using Optionals = c10::List<OptionalTensor>;
using Type = std::optional<at::ScalarType>;

constexpr const char* kOp = "freeze";

cpu::WeightType weight_type(at::ScalarType type) {
  TORCH_CHECK_TYPE(type == at::kFloat || type == at::kBFloat16 || type == at::kChar, kOp,
                   ": layers multiply in float32, bfloat16 or int8, but got ", type);
  return type == at::kFloat  ? cpu::WeightType::Float32
         : type == at::kChar ? cpu::WeightType::Int8
                             : cpu::WeightType::BFloat16;
}

void check(const char* name, const Tensor& given, SymIntArrayRef shape, const Tensor& x) {
  TORCH_CHECK_TYPE(given.scalar_type() == at::kFloat || given.scalar_type() == at::kBFloat16, kOp,
                   ": ", name, " must be float32 or bfloat16, but got ", given.scalar_type());
  TORCH_CHECK(given.layout() == at::kStrided && !given.is_nested() &&
                  (given.is_cpu() || given.is_meta()) && given.device() == x.device() &&
                  expect(c10::sym_equals(given.sym_sizes(), shape)),
              kOp, ": ", name, " must be a dense tensor of shape ", shape,
              " on the CPU, but got shape ", given.sym_sizes(), " on ", given.device());
}

SymInt checked_depth(const Tensor& x) {
  check("the input", x, x.sym_sizes(), x);
  TORCH_CHECK(x.dim() > 0 && x.sym_size(-1) > 0, kOp,
              ": the input needs 1 or more features, but has shape ", x.sym_sizes());
  return x.sym_size(-1);
}

// Hands out tensors as contiguous floats, and keeps those alive.
class Floats {
 public:
  explicit Floats(const Tensor& x) : x_(x) {}

  const float* operator()(const char* name, const OptionalTensor& given, SymIntArrayRef shape) {
    if (given) {
      check(name, *given, shape, x_);
    }
    return !given || is_opaque(x_)
               ? nullptr
               : held_.emplace_back(cast(*given, at::kFloat).contiguous()).const_data_ptr<float>();
  }

  Tensor new_result(SymIntArrayRef shape) const {
    return is_opaque(x_) ? at::empty_symint(shape, x_.options()) : new_recycled(held_[0], shape);
  }

 private:
  const Tensor& x_;
  c10::SmallVector<Tensor, 8> held_;
};

struct Layer final : cpu::ExactWeights {
  Layer(const Tensor& given, at::ScalarType type)
      : weight(given), packed(PackedWeight::of(given, type)) {}
  const float* of_input(int64_t input) const override {
    return packed->exact_weights(weight, input);
  }

  const Tensor& weight;
  std::shared_ptr<const PackedWeight> packed;
};

// A result for each layer, or one for a gated pair. With `keeps_norm`, the norm of x follows.
std::vector<Tensor> packed_linear(const Backend&, In x, at::TensorList weights, Optionals biases,
                                  at::ScalarType type, std::string_view activation,
                                  const OptionalTensor& residual, bool is_gated,
                                  const OptionalTensor& norm_weight,
                                  const OptionalTensor& norm_bias, std::optional<double> norm_eps,
                                  bool is_centred, bool keeps_norm) {
  const size_t count = weights.size();
  TORCH_CHECK(count > 0 && biases.size() == count && (count == 1 || !residual) &&
                  (count == 2 || !is_gated) && (norm_eps || !keeps_norm),
              kOp, ": expected a bias for each weight, one weight with a residual and two with a ",
              "gate, but got ", count, " weights");
  const SymInt depth = checked_depth(x);
  // A sum of int8 products must fit in 32 bits.
  TORCH_CHECK(type != at::kChar || depth <= 65536, kOp,
              ": expected at most 65536 features in int8, but got ", depth);
  Floats floats(x);
  cpu::Linear problem{.type = weight_type(type),
                      .x = floats("the input", x, x.sym_sizes()),
                      .activation = activation_named(kOp, activation),
                      .is_gated = is_gated};
  SymShape shape(x.sym_sizes().begin(), x.sym_sizes().end());
  std::vector<Tensor> results;
  std::vector<Layer> layers;
  std::vector<cpu::Projection> projections;
  layers.reserve(count);
  for (size_t i = 0; i < count; ++i) {
    TORCH_CHECK(weights[i].dim() == 2 && weights[i].sym_size(0) > 0, kOp,
                ": a weight must be a matrix with rows, but got shape ", weights[i].sym_sizes());
    if (i == 0 || !is_gated) {
      shape.back() = weights[i].sym_size(0);
      results.push_back(floats.new_result(shape));
    }
    check("a weight", weights[i], {shape.back(), depth}, x);
    const float* const bias = floats("a bias", biases.get(i), {shape.back()});
    if (!is_opaque(x)) {
      const Layer& layer = layers.emplace_back(weights[i], type);
      projections.push_back({weights[i].size(0), layer.packed->panels(), layer.packed->scales(),
                             bias, results.back().data_ptr<float>(), 0, 0, &layer,
                             layer.packed->is_halved()});
    }
  }
  problem.residual = floats("the residual", residual, shape);
  cpu::RowNorm norm{floats("a norm's weight", norm_weight, {depth}),
                    floats("a norm's bias", norm_bias, {depth}),
                    static_cast<float>(norm_eps.value_or(0)), is_centred, nullptr};
  if (keeps_norm) {
    results.push_back(floats.new_result(x.sym_sizes()));
  }
  if (!is_opaque(x)) {
    norm.out = keeps_norm ? results.back().data_ptr<float>() : nullptr;
    problem.depth = problem.row_stride = x.size(-1);
    problem.rows = x.numel() / problem.depth;
    problem.projections = projections;
    problem.norm = norm_eps ? &norm : nullptr;
    cpu::linear_kernels().linear(problem);
  }
  for (Tensor& result : results) {
    result = cast(result, x.scalar_type());
  }
  return results;
}

Tensor row_norm(const Backend&, In x, const OptionalTensor& weight, const OptionalTensor& bias,
                double eps, bool is_centred) {
  const SymInt depth = checked_depth(x);
  Floats floats(x);
  const float* const rows = floats("the input", x, x.sym_sizes());
  const Tensor out = floats.new_result(x.sym_sizes());
  cpu::RowNorm norm{floats("a norm's weight", weight, {depth}),
                    floats("a norm's bias", bias, {depth}), static_cast<float>(eps), is_centred};
  if (!is_opaque(x)) {
    norm.out = out.data_ptr<float>();
    cpu::linear_kernels().row_norm(x.numel() / x.size(-1), x.size(-1), rows, norm);
  }
  return cast(out, x.scalar_type());
}

// cos and sin broadcast to x, at most three of whose leading dims are not 1. The result has x's
// order of dims.
Tensor rotary(const Backend&, In x, In cos, In sin) {
  const SymInt depth = checked_depth(x);
  Dims dims;
  for (int64_t d = 0; d + 1 < x.dim(); ++d) {
    if (!TORCH_STATICALLY_KNOWN_TRUE(x.sym_size(d).sym_eq(1))) {
      dims.push_back(d);
    }
  }
  TORCH_CHECK(
      dims.size() <= 3 && depth % 2 == 0 && x.sym_stride(-1) == 1, kOp,
      ": a rotation needs up to 4 dims above 1 and an even number of adjacent features, but got ",
      "shape ", x.sym_sizes(), " with strides ", x.sym_strides());
  const std::array all{x, cos.contiguous().expand_symint(x.sym_sizes()),
                       sin.contiguous().expand_symint(x.sym_sizes())};
  for (const Tensor& part : all) {
    TORCH_CHECK(
        part.scalar_type() == at::kFloat && part.device() == x.device() && part.sym_stride(-1) == 1,
        kOp, ": a rotation needs float32 angles for each feature, but got ", part.scalar_type(),
        " of shapes ", cos.sym_sizes(), " and ", sin.sym_sizes());
  }
  Tensor out = at::empty_like(x);
  if (is_opaque(x) || x.numel() == 0) {
    return out;
  }
  const auto leading = [&](at::IntArrayRef numbers) {
    cpu::Rotary::Sizes three{1, 1, 1};
    std::ranges::transform(dims, three.begin(), [&](int64_t d) { return numbers[d]; });
    return three;
  };
  const auto rows = [&](const Tensor& part) {
    return cpu::Rotary::Rows<const float>{part.const_data_ptr<float>(), leading(part.strides())};
  };
  cpu::linear_kernels().rotary({leading(x.sizes()),
                                x.size(-1) / 2,
                                rows(all[0]),
                                rows(all[1]),
                                rows(all[2]),
                                {out.data_ptr<float>(), leading(out.strides())}});
  return out;
}

using Option = const OptionalTensor&;
constinit const prim::Primitive<std::vector<Tensor>(In, at::TensorList, Optionals, at::ScalarType,
                                                    std::string_view, Option, bool, Option, Option,
                                                    std::optional<double>, bool, bool)>
    kPackedLinear{"_packed_linear"};
constinit const prim::Primitive<Tensor(In, Option, Option, double, bool)> kRowNorm{"_row_norm"};
constinit const prim::Primitive<Tensor(In, In, In)> kRotary{"_rotary"};

// Takes jagged or dense input. With no type, it multiplies in that of the weight.
Tensor frozen_linear(const Tensor& x, const Tensor& weight, const OptionalTensor& bias, Type type) {
  const bool jagged = is_jagged(x);
  TORCH_CHECK(x.dim() > 0 && (!jagged || structure_of(x).ends_in_regular(1, x.dim())) &&
                  x.sym_size(-1) == weight.sym_size(-1),
              kOp, ": this layer takes ", weight.sym_size(-1), " features, but got shape ",
              x.sym_sizes());
  TORCH_CHECK_NOT_IMPLEMENTED(!x._fw_grad(0).defined(), kOp,
                              ": a frozen layer has no forward-mode derivative");
  const Jagged input = jagged ? unwrap(x) : Jagged{x};
  const Tensor result =
      kPackedLinear(input.values, weight, Optionals{bias}, type.value_or(weight.scalar_type()),
                    "none", {}, false, {}, {}, {}, false, false)[0];
  return jagged ? wrap({result, input.structure}) : result;
}

} // namespace

std::vector<Definition> frozen_primitives() {
  return {define(kPackedLinear,
                 "(Tensor x, Tensor[] weights, Tensor?[] biases, ScalarType dtype, "
                 "str activation=\"none\", Tensor? residual=None, bool is_gated=False, "
                 "Tensor? norm_weight=None, Tensor? norm_bias=None, float? norm_eps=None, "
                 "bool is_centred=False, bool keeps_norm=False) -> Tensor[]",
                 packed_linear),
          define(kRowNorm,
                 "(Tensor x, Tensor? weight, Tensor? bias, float eps, bool is_centred) -> Tensor",
                 row_norm),
          define(kRotary, "(Tensor x, Tensor cos, Tensor sin) -> Tensor", rotary)};
}

TORCH_LIBRARY_FRAGMENT(jagged, m) {
  define_like_rule(
      m, "_frozen_linear(Tensor x, Tensor weight, Tensor? bias, ScalarType? dtype) -> Tensor",
      frozen_linear);
}

} // namespace jagged
