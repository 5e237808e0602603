#include "core/layout/structure.h"

namespace jagged {

std::vector<Tensor> Structure::tensors() const {
  if (matrix) {
    return {matrix->major()->offsets(), matrix->minor()->offsets()};
  }
  if (raggedness->is_slice()) {
    return {raggedness->offsets(), raggedness->lengths(), raggedness->offsets()};
  }
  if (raggedness->has_holes()) {
    return {raggedness->offsets(), raggedness->lengths()};
  }
  return {raggedness->offsets()};
}

Structure Structure::rebuilt(at::TensorList tensors, const SymInt& rows) const {
  Structure result = *this;
  if (minor_dim != 0) {
    result.matrix = RaggedMatrix::of(Raggedness::from_offsets(tensors[0]),
                                     Raggedness::from_offsets(tensors[1]), rows);
    result.raggedness = result.matrix->cells();
  } else if (tensors.size() > 1) {
    result.raggedness = Raggedness::with_holes(tensors[0], tensors[1], rows, tensors.size() == 3);
  } else {
    result.raggedness = Raggedness::from_offsets(tensors[0], rows);
  }
  return result;
}

} // namespace jagged
