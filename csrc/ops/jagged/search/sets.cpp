#include "ops/jagged/search/sets.h"

namespace jagged {

PointSets::PointSets(const Backend& backend, const char* op, const Tensor& rows,
                     const Tensor& offsets)
    : Sequences(backend, op, offsets, rows), op_(op), given_(rows) {
  check_floating(op, rows);
  TORCH_CHECK(rows.dim() == 2, op, ": values must have shape (rows, features), but got ",
              rows.sym_sizes());
}

void PointSets::require_like(const char* name, const PointSets& other) const {
  check_matches(op_, name, given_, {given_.sym_size(0), other.given_.sym_size(1)}, other.given_);
}

const Tensor& PointSets::rows() const {
  if (!rows_.defined()) {
    const Tensor wide = cast(given_, at::toOpMathType(given_.scalar_type()));
    rows_ = wide.size(1) == 0 ? wide.new_zeros({wide.size(0), 1}) : wide.contiguous();
  }
  return rows_;
}

kernels::cpu::Sets PointSets::for_kernel() const {
  for (int64_t i = 0; i < count(); ++i) {
    TORCH_CHECK(length(i) < std::numeric_limits<int32_t>::max(), op_,
                ": a sequence must have fewer than 2^31 rows, but sequence ", i, " has ",
                length(i));
  }
  return {rows().const_data_ptr(), host().data(), count()};
}

} // namespace jagged
