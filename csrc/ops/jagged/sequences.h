// The checks that every primitive makes, and the step from tensors to kernel arguments.
#pragma once

#include "core/offsets.h"
#include "kernels/cpu/kernels.h"

namespace jagged {

// Offsets that have been checked against the rows that they divide.
class Sequences {
 public:
  Sequences(std::string_view op, const Tensor& offsets, const Tensor& values);
  // For rows that are yet to be made, on the device of `source`.
  Sequences(std::string_view op, const Tensor& offsets, const SymInt& rows, const Tensor& source);

  const SymInt& batch() const { return batch_; }

  // The offsets of a matrix of this one's rows by the other's for each sequence: `cells` in all.
  std::vector<int64_t> pair_offsets(const Sequences& other, const SymInt& cells) const;
  void require_same_batch(const Sequences& other) const;

  // The rest is not for meta tensors.
  int64_t count() const { return std::ssize(offsets_) - 1; }
  const int64_t* offsets() const { return offsets_.data(); }
  int64_t length(int64_t i) const { return offsets_[i + 1] - offsets_[i]; }
  Tensor slice(const Tensor& values, int64_t i) const {
    return values.slice(0, offsets_[i], offsets_[i + 1]);
  }
  Tensor lengths(at::Device device) const { return lengths_of(host_).to(device); }
  void require_at_least(int64_t length) const;

  // A row of `values` counted in elements, or in bytes.
  kernels::Rows rows(const Tensor& values) const;
  kernels::Rows byte_rows(const Tensor& values) const;

  // Fills each sequence of `out`, or each row, with f(i).
  Tensor fill_sequences(const Tensor& out, c10::function_ref<Tensor(int64_t)> f) const;
  Tensor fill_rows(const Tensor& out, c10::function_ref<Tensor(int64_t)> f) const;

 private:
  std::string_view op_;
  SymInt batch_;
  Tensor host_;
  std::span<const int64_t> offsets_;
};

void check_dense(std::string_view op, std::string_view name, const Tensor& tensor,
                 int64_t least_rank = 1);
void check_floating(std::string_view op, const Tensor& values);
// `tensor` has the given shape, and the dtype and device of `like`.
void check_matches(std::string_view op, std::string_view name, const Tensor& tensor,
                   SymIntArrayRef shape, const Tensor& like);

// An uninitialised, contiguous tensor shaped like `like` but for its first dims.
Tensor new_rows(const Tensor& like, SymIntArrayRef leading,
                std::optional<at::ScalarType> dtype = std::nullopt);
inline Tensor new_like(const Tensor& like, std::optional<at::ScalarType> dtype = std::nullopt) {
  return new_rows(like, {like.sym_size(0)}, dtype);
}
// Whether a result needs no filling in.
inline bool is_complete(const Tensor& out) {
  return is_opaque(out) || out.numel() == 0;
}

// Whether kernels can read the tensor's memory; and compute in its dtype, if need be as int64.
bool has_copy_kernel(const Tensor& tensor);
bool has_floating_kernel(const Tensor& tensor);
bool has_kernel(const Tensor& tensor);
kernels::DType kernel_dtype(const Tensor& tensor);
// Contiguous, with integers and bools widened to int64.
Tensor kernel_input(const Tensor& tensor);

// Turned off, the CPU takes the route of devices that have no kernels. That is how tests reach it.
void set_kernels_enabled(bool enabled);

} // namespace jagged
