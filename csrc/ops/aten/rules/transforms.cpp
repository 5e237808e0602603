// The ops that forward-mode AD and is_grads_batched call.
#include "core/tensor/wrapping.h"
#include "ops/aten/engine/rule.h"

namespace jagged {
namespace {

Results make_dual(Call& call) {
  const Tensor primal = call.tensor(), tangent = call.tensor(1);
  TORCH_CHECK(is_jagged(primal) && is_jagged(tangent) && primal.dim() == tangent.dim() &&
                  position_of(primal) == position_of(tangent),
              "make_dual: the tangent must have the primal's shape, ", primal.sym_sizes(),
              ", but got ", tangent.sym_sizes());
  const Jagged x = unwrap_view(primal);
  call[1] = x.raggedness().with_zero_holes(values_as("make_dual", unwrap(tangent), x.structure),
                                           x.dim() - 1);
  return view_of(primal, {call.on(x.values).tensor(), x.structure});
}

Results parts_of_dual(Call& call) {
  const Tensor dual = call.tensor();
  const Jagged x = unwrap_view(dual);
  return call.on(x.values).map(
      [&](const Tensor& values) { return view_of(dual, {values, x.structure}); });
}

// A tangent is stored exactly as its primal is.
Results zeros_for_tangent(Call& call) {
  const Tensor model = call.tensor(1);
  TORCH_CHECK_NOT_IMPLEMENTED(call[2].toInt() == 0, "a jagged tangent cannot have batch dims");
  call.map_tensors(stored_elements);
  const Tensor zeros = call.finish().tensor();
  return is_jagged(model) ? wrap({zeros, structure_of(model)}) : zeros;
}

Results is_stored_alike(Call& call) {
  const Tensor a = call.tensor(), b = call.tensor(1);
  if (!is_jagged(a) || !is_jagged(b) || structure_of(a).raggedness != structure_of(b).raggedness ||
      structure_of(a).stored_order() != structure_of(b).stored_order()) {
    return Results::of(false);
  }
  call[1] = impl_of(b).values();
  return call.on(impl_of(a).values());
}

template <Tensor (*kChange)(const Tensor&, int64_t, const OnDim&)>
Results change_mapping(Call& call) {
  IValue& dim = call[call.find("out_dim") != nullptr ? "out_dim" : "batch_dim"];
  return kChange(call.tensor(), dim.toInt(), [&](const Tensor& values, int64_t own) {
    dim = own;
    return call.on(values).tensor();
  });
}

const RuleTable kRules("Transforms",
                       {
                           {"_make_dual", make_dual, "V", kLayout},
                           {"_fw_primal _unpack_dual", parts_of_dual, "V", kLayout},
                           {"_new_zeros_with_same_feature_meta", zeros_for_tangent, "D", kOnValues},
                           {"_has_same_storage_numel", is_stored_alike, "D", kQuery},
                           {"_add_batch_dim", change_mapping<with_dim_mapped>, "V", kLayout},
                           {"_remove_batch_dim", change_mapping<with_dim_unmapped>, "V", kLayout},
                       });

} // namespace
} // namespace jagged
