#include "ops/jagged/library.h"

#include "kernels/cpu/kernels.h"
#include "ops/jagged/attention/fused.h"
#include "ops/jagged/broadcast.h"
#include "ops/jagged/checks.h"
#include "ops/jagged/chosen.h"
#include "ops/jagged/convolution.h"
#include "ops/jagged/define.h"
#include "ops/jagged/embedding.h"
#include "ops/jagged/frozen.h"
#include "ops/jagged/linear.h"
#include "ops/jagged/mapping.h"
#include "ops/jagged/matmul.h"
#include "ops/jagged/norm.h"
#include "ops/jagged/order.h"
#include "ops/jagged/pairs.h"
#include "ops/jagged/ranges.h"
#include "ops/jagged/reduce.h"
#include "ops/jagged/scan.h"
#include "ops/jagged/search/search.h"
#include "ops/jagged/softmax.h"

namespace jagged {
namespace {

std::vector<Definition> all_primitives() {
  std::vector<Definition> all;
  for (const auto family :
       {attention_primitives, broadcast_primitives, checks_primitives, chosen_primitives,
        convolution_primitives, embedding_primitives, frozen_primitives, linear_primitives,
        matmul_primitives, norm_primitives, order_primitives, ranges_primitives, reduce_primitives,
        scan_primitives, softmax_primitives, pairs_primitives, nearest_primitives,
        farthest_primitives, maxsim_primitives}) {
    std::ranges::move(family(), std::back_inserter(all));
  }
  return all;
}

} // namespace

void register_primitives(torch::Library& library, const Backend& backend) {
  for (const Definition& primitive : all_primitives()) {
    library.impl(primitive.op->name(), primitive.kernel_for(backend));
  }
}

TORCH_LIBRARY(jagged, m) {
  for (const Definition& primitive : all_primitives()) {
    declare(m, *primitive.op, primitive.signature, primitive.trait);
  }
}

TORCH_LIBRARY_IMPL(jagged, CPU, m) {
  register_primitives(m, {&kernels::cpu::kernels()});
}

TORCH_LIBRARY_IMPL(jagged, Meta, m) {
  register_primitives(m, {});
}

// Any device that registers no kernels of its own.
TORCH_LIBRARY_IMPL(jagged, CompositeExplicitAutograd, m) {
  register_primitives(m, {});
}

TORCH_LIBRARY_IMPL(jagged, FuncTorchBatched, m) {
  for (const Definition& primitive : all_primitives()) {
    m.impl(primitive.op->name(), vmap_kernel(primitive.trait == Trait::ByColumns));
  }
}

TORCH_LIBRARY_IMPL(jagged, Autograd, m) {
  for (const Definition& primitive : all_primitives()) {
    m.impl(primitive.op->name(), autograd_kernel(primitive.derivative));
  }
}

} // namespace jagged
