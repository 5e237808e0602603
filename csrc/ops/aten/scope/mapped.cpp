#include "ops/aten/scope/mapped.h"

#include "core/tensor/hiding.h"
#include "ops/aten/engine/sequence_calls.h"

namespace jagged {

std::optional<Results> run_mapped(const Call& call, Vmap vmap) {
  const auto& returns = call.schema().returns();
  bool fits = !call.schema().is_mutable() && !call.returns_view() && !call.has_ragged_size() &&
              std::ranges::all_of(returns,
                                  [](const c10::Argument& result) {
                                    return *result.type() == *c10::TensorType::get();
                                  }) &&
              (call.op().hasKernelForDispatchKey(c10::DispatchKey::FuncTorchBatched) ||
               call.op().hasKernelForDispatchKey(c10::DispatchKey::FuncTorchBatchedDecomposition));
  Tensors rows;
  call.for_each_tensor([&](const Tensor& x) {
    fits = fits && (!is_jagged(x) || position_of(x).is_uniform());
    if (fits && is_jagged(x)) {
      rows.push_back(unwrap(x).values);
    }
  });
  const Mapped on_one = [&](const Tensors& own) {
    Call dense = call;
    dense.map_tensors(
        [next = own.begin()](const Tensor& x) mutable { return is_jagged(x) ? *next++ : x; });
    return tensors_in(dense.finish());
  };
  const std::optional<Tensors> mapped = fits ? vmap(on_one, rows) : std::nullopt;
  if (!mapped) {
    return std::nullopt;
  }
  Results results;
  for (const Tensor& result : *mapped) {
    results.push_back(as_uniform(result));
  }
  return results;
}

} // namespace jagged
