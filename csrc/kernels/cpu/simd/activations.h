// The activations that the linear kernel applies to its results.
#pragma once

#include "kernels/cpu/linear.h"
#include "kernels/cpu/simd/vec.h"

namespace jagged::kernels::cpu::CPU_CAPABILITY {

// x * sigmoid(gate)
C10_ALWAYS_INLINE Vec<float> gated(const Vec<float>& x, const Vec<float>& gate) {
  using V = Vec<float>;
  const V small = exp_negative(gate | V(-0.0F));
  return x * V::blendv(small, V(1), gate > V(0)) / (V(1) + small);
}

// The normal distribution's tail beyond `size`, up to 6. Its logarithm is nearly a polynomial.
C10_ALWAYS_INLINE Vec<float> normal_tail(const Vec<float>& size) {
  Vec<float> logarithm(2.01292269e-05F);
  for (const float coefficient : {-0.000507594797F, 0.00551310169F, -0.0368789066F, -0.318109427F,
                                  -0.797912859F, -0.693146555F}) {
    logarithm = at::vec::fmadd(logarithm, size, Vec<float>(coefficient));
  }
  return exp_negative(logarithm);
}

// GELU by tanh is x * sigmoid(kLinearGate * x + kCubicGate * x^3).
constexpr float kLinearGate = 1.59576912F, kCubicGate = 0.0713548163F;

template <Activation kKind>
C10_ALWAYS_INLINE Vec<float> activate(const Vec<float>& x) {
  using V = Vec<float>;
  if constexpr (kKind == Activation::Relu) {
    return at::vec::clamp_min(x, V(0));
  } else if constexpr (kKind == Activation::Gelu) { // The error is about 1e-7.
    const V size = at::vec::clamp_max(x.abs(), V(6));
    return at::vec::clamp_min(x, V(0)) - size * normal_tail(size);
  } else if constexpr (kKind == Activation::GeluTanh) {
    return gated(x, x * at::vec::fmadd(x * x, V(kCubicGate), V(kLinearGate)));
  } else if constexpr (kKind == Activation::Silu) {
    return gated(x, x);
  } else {
    return x;
  }
}

// The derivative of activate().
template <Activation kKind>
C10_ALWAYS_INLINE Vec<float> slope(const Vec<float>& x) {
  using V = Vec<float>;
  using at::vec::fmadd;
  const auto of_gated = [&](const V& gate, const V& gate_slope) C10_ALWAYS_INLINE_ATTRIBUTE {
    const V share = gated(V(1), gate);
    return fmadd(x * share * (V(1) - share), gate_slope, share);
  };
  if constexpr (kKind == Activation::Relu) {
    return (x > V(0)) & V(1);
  } else if constexpr (kKind == Activation::Gelu) {
    const V tail = normal_tail(at::vec::clamp_max(x.abs(), V(6)));
    const V density = exp_negative(x * x * V(-0.5F)) * V(0.39894228F);
    return fmadd(x, density, V::blendv(tail, V(1) - tail, x > V(0)));
  } else if constexpr (kKind == Activation::GeluTanh) {
    return of_gated(x * fmadd(x * x, V(kCubicGate), V(kLinearGate)),
                    fmadd(x * x, V(3 * kCubicGate), V(kLinearGate)));
  } else if constexpr (kKind == Activation::Silu) {
    return of_gated(x, V(1));
  } else {
    return V(1);
  }
}

} // namespace jagged::kernels::cpu::CPU_CAPABILITY
