#include "core/layout/offsets.h"

#include "core/layout/required_ops.h"

namespace jagged {

void check_index_vector(std::string_view op, std::string_view name, const Tensor& vector,
                        at::Device device) {
  TORCH_CHECK(vector.layout() == at::kStrided && !vector.is_nested(), op, ": ", name,
              " must be a dense tensor, but got layout ", vector.layout());
  TORCH_CHECK(vector.dim() == 1, op, ": ", name, " must have 1 dim, but got shape ",
              vector.sym_sizes());
  const at::ScalarType dtype = vector.scalar_type();
  TORCH_CHECK(dtype == at::kLong || dtype == at::kInt, op, ": ", name,
              " must be int64 or int32, but got ", dtype);
  TORCH_CHECK(vector.device() == device, op, ": ", name, " must be on the device of the values, ",
              device, ", but got ", vector.device());
}

void check_offsets_form(std::string_view op, const Tensor& offsets, at::Device device) {
  check_index_vector(op, "offsets", offsets, device);
  TORCH_CHECK(expect(offsets.sym_size(0).sym_ge(1)), op,
              ": offsets must have one element more than the batch has sequences, but got none");
}

bool is_host_vector(const Tensor& vector) {
  return !is_opaque(vector) && vector.is_cpu() && vector.scalar_type() == at::kLong &&
         !is_mapped(without_derivatives(vector)) && vector.is_contiguous() && !is_watched();
}

Tensor new_host_vector(int64_t size) {
  return at::detail::empty_cpu({size}, at::kLong);
}

std::span<const int64_t> numbers(const Tensor& host_vector) {
  return {layout_vector(host_vector).const_data_ptr<int64_t>(),
          static_cast<size_t>(host_vector.numel())};
}

void check_ascending(std::string_view op, std::span<const int64_t> offsets, int64_t rows) {
  TORCH_CHECK(offsets[0] >= 0, op, ": offsets must not be negative, but offsets[0] = ", offsets[0]);
  const size_t i = std::ranges::is_sorted_until(offsets) - offsets.begin();
  TORCH_CHECK(i == offsets.size(), op, ": offsets must not decrease, but offsets[", i,
              "] = ", offsets[i], " follows offsets[", i - 1, "] = ", offsets[i - 1]);
  const size_t past = std::ranges::upper_bound(offsets, rows) - offsets.begin();
  TORCH_CHECK(past == offsets.size(), op, ": offsets must not exceed the ", rows,
              " rows of the values, but offsets[", past, "] = ", offsets[past]);
}

void check_packed_once(std::string_view op, const Tensor& offsets, const Tensor& host,
                       int64_t rows) {
  if (is_validated(offsets, rows)) {
    return;
  }
  const auto all = numbers(host);
  // The usual case goes without branches: a sign bit marks any fault.
  uint64_t signs = 0;
#pragma GCC unroll 4
  for (size_t i = 1; i < all.size(); ++i) {
    signs |= all[i] | (static_cast<uint64_t>(all[i]) - all[i - 1]);
  }
  if (signs >> 63 == 0 && all.front() == 0 && all.back() == rows) {
    return mark_validated(offsets, rows);
  }
  check_ascending(op, all, rows);
  TORCH_CHECK(all[0] == 0, op, ": offsets must begin at 0, but offsets[0] = ", all[0]);
  TORCH_CHECK(all.back() == rows, op, ": offsets must end at the ", rows,
              " rows of the values, but offsets[", all.size() - 1, "] = ", all.back());
}

void check_lengths(std::string_view op, std::span<const int64_t> offsets,
                   std::span<const int64_t> lengths, int64_t rows) {
  for (size_t i = 0; i < lengths.size(); ++i) {
    TORCH_CHECK(lengths[i] >= 0, op, ": lengths must not be negative, but lengths[", i,
                "] = ", lengths[i]);
    const bool last = i + 1 == lengths.size();
    const int64_t limit = last ? rows : offsets[i + 1];
    TORCH_CHECK(lengths[i] <= limit - offsets[i], op, ": lengths must not ",
                last ? "run past the values" : "make sequences overlap", ", but lengths[", i,
                "] = ", lengths[i], " from offsets[", i, "] = ", offsets[i], " passes row ", limit);
  }
}

Tensor starts_of(const Tensor& offsets) {
  return offsets.slice(0, 0, -1);
}

Tensor ends_of(const Tensor& offsets) {
  return offsets.slice(0, 1);
}

// On the CPU these three are plain loops: a batch is so small that dispatch would be most of the
// cost.
Tensor lengths_of(const Tensor& offsets) {
  if (is_host_vector(offsets)) {
    const auto all = numbers(offsets);
    Tensor lengths = new_host_vector(std::ssize(all) - 1);
    std::transform(all.begin() + 1, all.end(), all.begin(), lengths.data_ptr<int64_t>(),
                   std::minus{});
    return lengths;
  }
  return ends_of(offsets) - starts_of(offsets);
}

Tensor offsets_of(const Tensor& lengths) {
  if (is_host_vector(lengths)) {
    Tensor offsets = new_host_vector(lengths.numel() + 1);
    int64_t* total = offsets.data_ptr<int64_t>();
    *total = 0;
    for (const int64_t length : numbers(lengths)) {
      TORCH_CHECK(!__builtin_add_overflow(total[0], length, &total[1]),
                  "the lengths of a jagged tensor add up to more than its size can hold");
      ++total;
    }
    return offsets;
  }
  return at::constant_pad_nd(lengths.cumsum(0), {1, 0});
}

Tensor multiples(const SymInt& count, const SymInt& step, const Tensor& like) {
  if (is_host_vector(like)) {
    Tensor result = new_host_vector(count.expect_int());
    std::generate_n(result.data_ptr<int64_t>(), result.numel(),
                    [i = uint64_t{0}, by = step.expect_int()]() mutable { return by * i++; });
    return result;
  }
  return iota(count, like.device()) * at::Scalar(step);
}

void require(const Tensor& holds, const std::string& message, at::TensorList facts, Fault fault) {
  const Tensor passed = prim::check(holds, facts, message, fault == Fault::Index);
  if (is_opaque(passed)) {
    // The check raises its own error. This keeps a compiler from dropping it as unused.
    at::_assert_async(passed, "a check of jagged lengths failed");
  }
}

} // namespace jagged
