// The pointwise steps of all pairs' distances and of their gradients, in one pass each.
#include "kernels/cpu/simd/rowwise.h"
#include "kernels/cpu/simd/search.h"

namespace jagged::kernels::cpu::CPU_CAPABILITY {

using V = Vec<float>;

void take_roots(int64_t count, float* squares) {
  parallel_for(count, kGrain, [&](int64_t begin, int64_t end) {
    float* const own = squares + begin;
    along_row(end - begin, [=](int64_t k, int64_t used) C10_ALWAYS_INLINE_ATTRIBUTE {
      const V square = fetch(own + k, used);
      store(own + k, V::blendv(square, V(0), square < V(0)).sqrt(), used);
    });
  });
}

void divide_by_distances(int64_t count, const float* gradients, const float* distances,
                         float* ratios) {
  parallel_for(count, kGrain, [=](int64_t begin, int64_t end) {
    along_row(end - begin, [=](int64_t k, int64_t used) C10_ALWAYS_INLINE_ATTRIBUTE {
      const V distance = fetch(distances + begin + k, used);
      const V ratio = fetch(gradients + begin + k, used) / distance;
      store(ratios + begin + k, V::blendv(ratio, V(0), distance == V(0)), used);
    });
  });
}

} // namespace jagged::kernels::cpu::CPU_CAPABILITY
