#include "ops/jagged/sequences.h"

#include "ops/jagged/recycling.h"

#include <numeric>

namespace jagged {
namespace {

SymInt checked_rows(std::string_view op, const Tensor& values) {
  check_dense(op, "values", values);
  return values.sym_size(0);
}

int64_t row_size(const Tensor& values) {
  return c10::multiply_integers(values.sizes().slice(1));
}

} // namespace

Sequences::Sequences(const Backend& backend, std::string_view op, const Tensor& offsets,
                     const Tensor& values)
    : Sequences(backend, op, offsets, checked_rows(op, values), values) {}

Sequences::Sequences(const Backend& backend, std::string_view op, const Tensor& offsets,
                     const SymInt& rows, const Tensor& source,
                     const std::optional<SymInt>& max_seqlen)
    : backend_(backend), op_(op) {
  check_dense(op, "values", source);
  check_offsets_form(op, offsets, source.device());
  batch_ = offsets.sym_size(0) - 1;
  TORCH_CHECK(is_opaque(source) || !is_opaque(offsets), op,
              ": offsets must hold data when the values do, but got a ", offsets.toString());
  if (is_opaque(offsets)) {
    return;
  }
  const int64_t bound = max_seqlen.value_or(rows).expect_int();
  TORCH_CHECK(!max_seqlen || bound >= 0, op, ": max_seqlen must not be negative, but got ", bound);
  offsets_ = layout_vector(cast(offsets, at::kLong).contiguous());
  rows_ = {offsets_.const_data_ptr<int64_t>(), offsets.size(0) - 1, 1, {}, rows.expect_int(),
           std::min(rows.expect_int(), bound)};
  const kernels::DeviceKernels* device = backend.device;
  // Rows with no sequence to hold them are an error that kernels cannot stay within.
  const bool possible = total() == 0 || (total() > 0 && count() > 0);
  if (device != nullptr && possible && !known_on_host(offsets_).defined()) {
    if (!is_validated(offsets_, total())) {
      device->check_offsets(op, rows_, 0);
      mark_validated(offsets_, total());
    }
    return;
  }
  const auto all = host();
  if (device != nullptr || max_seqlen) {
    rows_.longest = std::transform_reduce(
        all.begin() + 1, all.end(), all.begin(), int64_t{0},
        [](int64_t a, int64_t b) { return std::max(a, b); }, std::minus{});
    TORCH_CHECK(longest() <= bound, op, ": max_seqlen must bound all lengths, but it is ", bound,
                " and the longest is ", longest());
  }
}

std::span<const int64_t> Sequences::read() const {
  host_ = on_host(offsets_);
  host_numbers_ = numbers(host_);
  check_packed_once(op_, offsets_, host_, rows_.total);
  return host_numbers_;
}

void Sequences::require_same_batch(const Sequences& other) const {
  TORCH_CHECK(expect(batch_.sym_eq(other.batch_)), op_,
              ": all offsets must describe one batch size, but got ", batch_, " and ", other.batch_,
              " sequences");
}

Tensor Sequences::pair_offsets(const Sequences& other, const SymInt& cells) const {
  require_same_batch(other);
  if (!offsets_.defined()) {
    return {};
  }
  if (!is_known() || !other.is_known()) {
    Tensor offsets = offsets_of(lengths() * other.lengths());
    at::_assert_async(offsets[-1] == cells.expect_int(),
                      c10::str(op_, ": the products of the lengths must add up to ", cells));
    return offsets;
  }
  const Tensor offsets = new_host_vector(count() + 1);
  const std::span result(offsets.data_ptr<int64_t>(), count() + 1);
  result[0] = 0;
  for (int64_t i = 0; i < count(); ++i) {
    int64_t size = 0;
    const bool overflows = __builtin_mul_overflow(length(i), other.length(i), &size) ||
                           __builtin_add_overflow(result[i], size, &result[i + 1]);
    TORCH_CHECK(!overflows, op_,
                ": the products of the lengths overflow a tensor's size at sequence ", i);
  }
  TORCH_CHECK(result.back() == cells, op_, ": the products of the lengths add up to ",
              result.back(), " cells, but got ", cells);
  return upload(offsets, offsets_.device());
}

void Sequences::require_at_least(int64_t least) const {
  if (offsets_.defined() && !is_known()) {
    return backend_.device->check_offsets(op_, rows_, least);
  }
  for (int64_t i = 0; i < count(); ++i) {
    TORCH_CHECK_INDEX(
        length(i) >= least, op_, ": ",
        least == 1 ? "no sequence may be empty" : c10::str("every length must be at least ", least),
        ", but sequence ", i, " has length ", length(i));
  }
}

kernels::Rows Sequences::kernel_rows(const Tensor& values) const {
  return {rows_.offsets, count(), row_size(values), kernel_dtype(values), total(), longest()};
}

kernels::Rows Sequences::byte_rows(const Tensor& values) const {
  return {rows_.offsets, count(), row_size(values) * values.element_size(), {}, total(), longest()};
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
  const SymShape shape = concat(leading, like.sym_sizes().slice(1));
  // The system gives such a block fresh pages each time, and huge ones take less time.
  constexpr int64_t kLargeBytes = int64_t{32} << 20;
  if (!is_opaque(like) && dtype.value_or(like.scalar_type()) == like.scalar_type() &&
      product(shape) > kLargeBytes / like.element_size()) {
    return new_recycled(like, shape);
  }
  return at::empty_symint(shape, like.options().dtype(dtype.value_or(like.scalar_type())));
}

} // namespace jagged
