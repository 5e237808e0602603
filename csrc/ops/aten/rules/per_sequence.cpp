// Ops that run once for each length.
#include "ops/aten/helpers/per_sequence.h"
#include "ops/aten/helpers/along.h"
#include "ops/aten/lists/rules.h"

namespace jagged {
namespace {

Dims ragged_dims_of(const Tensor& x) {
  return is_jagged(x) ? structure_of(x).ragged_dims() : Dims();
}

Results stays_ragged(Call& call) {
  const Tensor x = call.tensor();
  if (call.dim(x.dim()) == 0) {
    refuse_dim(call, "batch dim");
  }
  return per_sequence(call, ragged_dims_of(x), kLayer.weights);
}

// A dim whose size is given as a number becomes regular.
Results resample(Call& call) {
  const Tensor x = call.tensor();
  const IValue& given = call["output_size"];
  const std::vector<SymInt> sizes = given.isNone() ? std::vector<SymInt>() : given.toSymIntVector();
  return per_sequence(call, ragged_dims_after(x, last_dims(x, x.dim() - 2), sizes));
}

Results im2col(Call& call) {
  const Tensor x = call.tensor();
  TORCH_CHECK_NOT_IMPLEMENTED(x.dim() == 4 && !structure_of(x).is_ragged(1),
                              "unfold: expected shape (batch, channels, height, width), but got ",
                              x.sym_sizes());
  return per_sequence(call, {2});
}

Results searchsorted(Call& call) {
  if (!is_jagged(call[0]) && call.tensor().dim() == 1) {
    return on_values(call);
  }
  return per_sequence(call, ragged_dims_of(call.tensor(1)));
}

Results multinomial(Call& call) {
  return per_sequence(call, {});
}

const RuleTable kRules(
    "Loops over the lengths",
    {
        {"index_add index_copy index_fill index_reduce",
         stays_ragged,
         "-LL",
         {.handling = Handling::Aligned, .dims = "dim", .weights = "index value"}},
        {"upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact1d "
         "_upsample_nearest_exact2d _upsample_nearest_exact3d upsample_linear1d "
         "upsample_bilinear2d upsample_trilinear3d upsample_bicubic2d _upsample_bilinear2d_aa "
         "_upsample_bicubic2d_aa",
         resample, "L", kLayer},
        {"im2col", im2col, "L", kLayer},
        {"multinomial", multinomial, "L", kLayer},
        {"searchsorted.Tensor", searchsorted, "L", kAcrossBatch.with(lists::searchsorted)},
    });

} // namespace

} // namespace jagged
