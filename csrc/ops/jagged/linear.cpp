#include "ops/jagged/linear.h"

#include "core/tracing/untraced_op.h"
#include "ops/jagged/define.h"
#include "ops/jagged/matmul.h"
#include "ops/jagged/recycling.h"

#include <ATen/SavedTensorHooks.h>
#include <ATen/Version.h>
#include <ATen/autocast_mode.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>

namespace jagged {
namespace {

namespace cpu = kernels::cpu;

bool is_float_on_cpu(const Tensor& t) {
  return t.is_cpu() && t.scalar_type() == at::kFloat && t.layout() == at::kStrided;
}

bool is_plain_float(const Tensor& t) {
  return is_float_on_cpu(t) && !is_opaque(t) && t.has_storage() && !t.is_neg() &&
         !t._fw_grad(0).defined();
}

bool fits_kernel(const Tensor& x, const Tensor& weight, const Tensor& bias) {
  return is_plain_float(x) && is_plain_float(weight) && x.dim() > 0 && weight.dim() == 2 &&
         x.size(-1) == weight.size(1) && weight.numel() > 0 && weight.stride(0) != 0 &&
         (!bias.defined() ||
          (is_plain_float(bias) && bias.dim() == 1 && bias.size(0) == weight.size(0)));
}

bool has_simd() {
  static const bool has = at::get_cpu_capability().starts_with("AVX");
  return has;
}

bool may_round_operands() {
  const at::Float32Precision precision =
      at::globalContext().float32Precision(at::Float32Backend::MKLDNN, at::Float32Op::MATMUL);
  return precision == at::Float32Precision::BF16 || precision == at::Float32Precision::TF32;
}

// For a tracer's tensors, whose elements come later.
bool will_fit_kernel(const Tensor& x, const Tensor& matrix) {
  return is_opaque(x) && is_float_on_cpu(x) && is_float_on_cpu(matrix) && matrix.dim() == 2 &&
         has_simd() && !at::autocast::is_autocast_enabled(at::kCPU) && !may_round_operands();
}

Tensor new_result(const Tensor& x, const Tensor& weight) {
  const SymShape shape = concat(x.sym_sizes().slice(0, x.dim() - 1), {weight.sym_size(0)});
  // A result that a backward pass may keep should take no more than it needs.
  return is_opaque(x) || at::GradMode::is_enabled() ? at::empty_symint(shape, x.options())
                                                    : new_recycled(x, shape);
}

// `problem` has only what follows the product.
void multiply(cpu::Linear problem, const Tensor& x, const Tensor& weight,
              const OptionalTensor& given_bias, const Tensor& out) {
  // Rows may overlap, as the windows of a convolution do.
  const Tensor rows = x.dim() == 2 && x.stride(1) == 1 ? x : x.contiguous();
  const Tensor bias = given_bias && given_bias->defined() ? given_bias->contiguous() : Tensor();
  const cpu::Projection projection{weight.size(0),
                                   weight.const_data_ptr(),
                                   nullptr,
                                   bias.defined() ? bias.const_data_ptr<float>() : nullptr,
                                   out.data_ptr<float>(),
                                   weight.stride(0),
                                   weight.stride(1)};
  problem.depth = weight.size(1);
  problem.rows = x.numel() / problem.depth;
  problem.x = rows.const_data_ptr<float>();
  problem.row_stride = x.dim() == 2 ? rows.stride(0) : problem.depth;
  problem.projections = std::span(&projection, 1);
  cpu::linear_kernels().linear(problem);
}

Tensor linear(const Backend& backend, const Tensor& x, const Tensor& weight,
              const OptionalTensor& bias) {
  if (backend.kernels == nullptr || !fits_kernel(x, weight, bias.value_or(Tensor()))) {
    return at::linear(x, weight, bias);
  }
  Tensor out = new_result(x, weight);
  multiply({cpu::WeightType::Float32}, x, weight, bias, out);
  return out;
}

// activation(linear(x)) * factor, and if asked for, the activation's slope. Graph passes call it.
std::vector<Tensor> fused_linear(const Backend&, const Tensor& x, const Tensor& given_weight,
                                 const OptionalTensor& bias, std::string_view activation,
                                 const OptionalTensor& given_factor, bool gives_slopes) {
  constexpr const char* kOp = "jagged::_fused_linear";
  const cpu::Activation kind = activation_named(kOp, activation);
  const bool is_shared = !is_opaque(x) && given_weight.dim() == 2 && given_weight.stride(0) == 0;
  const Tensor weight = is_shared ? given_weight.clone(at::MemoryFormat::Contiguous) : given_weight;
  TORCH_CHECK(is_opaque(x) || fits_kernel(x, weight, bias.value_or(Tensor())), kOp,
              ": expected a float32 layer on the CPU, but got a ", x.toString(), " of shape ",
              x.sym_sizes(), " and a weight of shape ", weight.sym_sizes());
  std::vector results{new_result(x, weight)};
  if (gives_slopes) {
    results.push_back(new_result(x, weight));
  }
  if (is_opaque(x)) {
    return results;
  }
  const Tensor factor = given_factor ? given_factor->contiguous() : Tensor();
  TORCH_CHECK(!given_factor || (is_plain_float(factor) && factor.is_same_size(results[0])), kOp,
              ": the factor must be float32 of shape ", results[0].sizes(), ", but got a ",
              factor.toString(), " of shape ", factor.sizes());
  multiply({.type = cpu::WeightType::Float32,
            .activation = kind,
            .residual = given_factor ? factor.const_data_ptr<float>() : nullptr,
            .multiplies = true,
            .slopes = gives_slopes ? results[1].data_ptr<float>() : nullptr},
           x, weight, bias, results[0]);
  return results;
}

using Option = const OptionalTensor&;
constinit const prim::Primitive<std::vector<Tensor>(prim::In, prim::In, Option, std::string_view,
                                                    Option, bool)>
    kFusedLinear{"_fused_linear"};

// For dense or jagged input: the kernel where it pays, and otherwise ATen's linear.
Tensor faster_linear(const Tensor& x, const Tensor& weight, const OptionalTensor& bias) {
  const Tensor added = bias.value_or(Tensor());
  return !x.is_nested() &&
                 (linear_kernel_pays(x, weight, added) || linear_kernel_will_pay(x, weight, added))
             ? prim::linear(x, weight, bias)
             : at::linear(x, weight, bias);
}

// a.T @ b. To the kernel, all the rows are one sequence. With AVX2 it is no faster than ATen's.
Tensor faster_contraction(const Tensor& a, const Tensor& b) {
  static const bool is_faster = at::get_cpu_capability() == "AVX512";
  if (!is_faster || !(linear_kernel_pays(a.t(), b.t(), {}) || will_fit_kernel(a, b))) {
    return a.t().mm(b);
  }
  const Tensor offsets = at::arange(2, a.options().dtype(at::kLong)) * at::Scalar(a.sym_size(0));
  return prim::contract(a, b, offsets).squeeze(0);
}

Gradients linear_derivative(const Recorded& r) {
  const auto flat = [](const Tensor& t) { return t.reshape_symint({-1, t.sym_size(-1)}); };
  Gradients gradients(3);
  if (r.wanted[0]) {
    gradients[0] = faster_linear(r.grad, r[1].t(), std::nullopt);
  }
  if (r.wanted[1]) {
    gradients[1] = faster_contraction(flat(r.grad), flat(r[0]));
  }
  if (r.wanted[2]) {
    gradients[2] = flat(r.grad).sum(0);
  }
  return gradients;
}

} // namespace

cpu::Activation activation_named(std::string_view op, std::string_view name) {
  constexpr std::array<std::string_view, 5> kNames{"none", "relu", "gelu", "gelu_tanh", "silu"};
  const auto found = std::ranges::find(kNames, name);
  TORCH_CHECK_VALUE(found != kNames.end(), op,
                    ": activation must be none, relu, gelu, gelu_tanh or silu, but got ", name);
  return static_cast<cpu::Activation>(found - kNames.begin());
}

bool fits_linear_kernel(const Tensor& x, const Tensor& weight, const Tensor& bias) {
  // Modes, autocast and lower precisions expect to meet ATen's own products. A checkpoint's two
  // runs must save the same tensors, even if a mode covers only one of them.
  return has_simd() && fits_kernel(x, weight, bias) &&
         !c10::impl::TorchDispatchModeTLS::any_modes_set() &&
         !at::SavedTensorDefaultHooks::get_hooks() &&
         !at::autocast::is_autocast_enabled(at::kCPU) && !may_round_operands();
}

bool linear_kernel_pays(const Tensor& x, const Tensor& weight, const Tensor& bias) {
  // With less, packing the weights costs more than the kernel saves.
  constexpr int64_t kLeastRows = 8;
  constexpr int64_t kLeastProducts = int64_t{1} << 20;
  return fits_linear_kernel(x, weight, bias) && x.numel() >= kLeastRows * x.size(-1) &&
         x.numel() * weight.size(0) >= kLeastProducts &&
         std::min(weight.size(0), weight.size(1)) >= cpu::kPanelPair;
}

bool linear_kernel_will_pay(const Tensor& x, const Tensor& weight, const Tensor& bias) {
  const auto is_wide = [](const SymInt& size) {
    return TORCH_GUARD_OR_FALSE(size.sym_ge(cpu::kPanelPair));
  };
  return will_fit_kernel(x, weight) && std::ranges::all_of(weight.sym_sizes(), is_wide) &&
         (!bias.defined() || (is_float_on_cpu(bias) && bias.dim() == 1));
}

std::vector<Definition> linear_primitives() {
  return {define(prim::linear, "(Tensor x, Tensor weight, Tensor? bias) -> Tensor", linear,
                 {linear_derivative, Keep::Factors}),
          define(kFusedLinear,
                 "(Tensor x, Tensor weight, Tensor? bias, str activation, Tensor? factor, "
                 "bool gives_slopes) -> Tensor[]",
                 fused_linear)};
}

} // namespace jagged
