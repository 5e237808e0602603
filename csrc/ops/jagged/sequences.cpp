#include "ops/jagged/sequences.h"

namespace jagged {
namespace {

std::atomic<bool> kernels_enabled = true;

SymInt checked_rows(std::string_view op, const Tensor& values) {
  check_dense(op, "values", values);
  return values.sym_size(0);
}

int64_t row_size(const Tensor& values) {
  return c10::multiply_integers(values.sizes().slice(1));
}

} // namespace

Sequences::Sequences(std::string_view op, const Tensor& offsets, const Tensor& values)
    : Sequences(op, offsets, checked_rows(op, values), values) {}

Sequences::Sequences(std::string_view op, const Tensor& offsets, const SymInt& rows,
                     const Tensor& source)
    : op_(op) {
  check_dense(op, "values", source);
  check_offsets_form(op, offsets, source.device());
  batch_ = offsets.sym_size(0) - 1;
  TORCH_CHECK(is_opaque(source) || !is_opaque(offsets), op,
              ": offsets must hold data when the values do, but got a ", offsets.toString());
  if (!is_opaque(offsets)) {
    host_ = on_host(offsets);
    offsets_ = numbers(host_);
    check_packed(op, offsets_, rows.expect_int());
  }
}

void Sequences::require_same_batch(const Sequences& other) const {
  TORCH_CHECK(expect(batch_.sym_eq(other.batch_)), op_,
              ": all offsets must describe one batch size, but got ", batch_, " and ", other.batch_,
              " sequences");
}

std::vector<int64_t> Sequences::pair_offsets(const Sequences& other, const SymInt& cells) const {
  require_same_batch(other);
  if (offsets_.empty()) {
    return {};
  }
  std::vector<int64_t> result(offsets_.size());
  for (int64_t i = 0; i < count(); ++i) {
    int64_t size = 0;
    const bool overflows = __builtin_mul_overflow(length(i), other.length(i), &size) ||
                           __builtin_add_overflow(result[i], size, &result[i + 1]);
    TORCH_CHECK(!overflows, op_,
                ": the products of the lengths overflow a tensor's size at sequence ", i);
  }
  TORCH_CHECK(result.back() == cells, op_, ": the products of the lengths add up to ",
              result.back(), " cells, but got ", cells);
  return result;
}

void Sequences::require_at_least(int64_t least) const {
  for (int64_t i = 0; i < count(); ++i) {
    TORCH_CHECK_INDEX(
        length(i) >= least, op_, ": ",
        least == 1 ? "no sequence may be empty" : c10::str("every length must be at least ", least),
        ", but sequence ", i, " has length ", length(i));
  }
}

kernels::Rows Sequences::rows(const Tensor& values) const {
  return {offsets(), count(), row_size(values), kernel_dtype(values)};
}

kernels::Rows Sequences::byte_rows(const Tensor& values) const {
  return {offsets(), count(), row_size(values) * values.element_size(), {}};
}

Tensor Sequences::fill_sequences(const Tensor& out, c10::function_ref<Tensor(int64_t)> f) const {
  for (int64_t i = 0; i < count(); ++i) {
    if (length(i) > 0) {
      slice(out, i).copy_(f(i));
    }
  }
  return out;
}

Tensor Sequences::fill_rows(const Tensor& out, c10::function_ref<Tensor(int64_t)> f) const {
  for (int64_t i = 0; i < count(); ++i) {
    out[i].copy_(f(i));
  }
  return out;
}

void check_dense(std::string_view op, std::string_view name, const Tensor& tensor,
                 int64_t least_rank) {
  TORCH_CHECK(tensor.defined(), op, ": ", name, " must be a tensor, but got None");
  TORCH_CHECK(tensor.layout() == at::kStrided && !tensor.is_nested() && !tensor.is_quantized(), op,
              ": ", name, " must be a plain dense tensor, but got a ", tensor.toString());
  TORCH_CHECK(tensor.dim() >= least_rank, op, ": ", name, " must have at least ", least_rank,
              " dims, but got shape ", tensor.sym_sizes());
}

void check_floating(std::string_view op, const Tensor& values) {
  TORCH_CHECK(values.is_floating_point(), op, ": values must be floating point, but got ",
              values.scalar_type());
}

void check_matches(std::string_view op, std::string_view name, const Tensor& tensor,
                   SymIntArrayRef shape, const Tensor& like) {
  check_dense(op, name, tensor, 0);
  TORCH_CHECK(expect(c10::sym_equals(tensor.sym_sizes(), shape)), op, ": ", name,
              " must have shape ", shape, ", but got ", tensor.sym_sizes());
  TORCH_CHECK(tensor.scalar_type() == like.scalar_type(), op, ": ", name, " must have dtype ",
              like.scalar_type(), ", but got ", tensor.scalar_type());
  TORCH_CHECK(tensor.device() == like.device(), op, ": ", name, " must be on device ",
              like.device(), ", but got ", tensor.device());
}

Tensor new_rows(const Tensor& like, SymIntArrayRef leading, std::optional<at::ScalarType> dtype) {
  return at::empty_symint(concat(leading, like.sym_sizes().slice(1)),
                          like.options().dtype(dtype.value_or(like.scalar_type())));
}

bool has_copy_kernel(const Tensor& tensor) {
  return tensor.is_cpu() && kernels_enabled;
}

bool has_floating_kernel(const Tensor& tensor) {
  const at::ScalarType dtype = tensor.scalar_type();
  return has_copy_kernel(tensor) && (dtype == at::kFloat || dtype == at::kDouble ||
                                     dtype == at::kBFloat16 || dtype == at::kHalf);
}

bool has_kernel(const Tensor& tensor) {
  const bool fits_int64 =
      at::isIntegralType(tensor.scalar_type(), true) && tensor.scalar_type() != at::kUInt64;
  return has_floating_kernel(tensor) || (has_copy_kernel(tensor) && fits_int64);
}

kernels::DType kernel_dtype(const Tensor& tensor) {
  switch (tensor.scalar_type()) {
    case at::kFloat:
      return kernels::DType::Float;
    case at::kDouble:
      return kernels::DType::Double;
    case at::kBFloat16:
      return kernels::DType::BFloat16;
    case at::kHalf:
      return kernels::DType::Half;
    default:
      TORCH_INTERNAL_ASSERT(tensor.scalar_type() == at::kLong);
      return kernels::DType::Int64;
  }
}

Tensor kernel_input(const Tensor& tensor) {
  return (tensor.is_floating_point() ? tensor : cast(tensor, at::kLong)).contiguous();
}

void set_kernels_enabled(bool enabled) {
  kernels_enabled = enabled;
}

} // namespace jagged
