#include "../../../include/torch_jagged/torch_jagged.h"
#include "core/tensor/construct.h"

namespace torch_jagged {

at::Tensor from_offsets(const at::Tensor& values, const at::Tensor& offsets) {
  return jagged::from_values(values, offsets, std::nullopt, 1, std::nullopt, std::nullopt);
}

at::Tensor from_list(at::TensorList sequences) {
  return jagged::from_sequences(sequences, std::nullopt, std::nullopt);
}

at::Tensor offsets(const at::Tensor& x) {
  const jagged::Structure& structure = jagged::structure_of(x);
  return (structure.has_levels() ? structure.first().lengths : structure.raggedness)
      ->offsets()
      .clone();
}

bool is_jagged(const at::Tensor& tensor) {
  return jagged::is_jagged(tensor);
}

} // namespace torch_jagged
