// The parts of a split batch get copies of the arguments, and so does the loop. A write to a copy
// reaches the caller's memory only after the call, and a write to that memory never reaches a copy.
// So an argument that changes during such a call must be the code's only way to its memory.
//
// All parts share one record. It ignores the order of uses, since the parts run in no given order.
#pragma once

#include "core/tensor/wrap.h"

namespace jagged {

// Finds the writes to a tensor that no op shows, such as those through NumPy.
class FirstBytes {
 public:
  explicit FirstBytes(const Tensor& x);
  bool have_changed() const;

 private:
  Tensor tensor_, bytes_;
};

// All but number_of() raise if the code has two ways to memory that changes.
class Aliases {
 public:
  // Adds the caller's argument, unless it is known. All must be added before the code runs.
  size_t number_of(const Tensor& argument);
  void write_to_copy(size_t number);
  // For a tensor that is no such copy, and so may lie on the caller's memory.
  void use_directly(const Tensor& x, bool writes);
  // After the last part. Returns the arguments whose copies must be written back.
  std::vector<Tensor> finish() const;

 private:
  // The addresses from a tensor's first byte to its last. Two storages may share them.
  struct Span {
    uintptr_t begin = 0, end = 0;
    bool overlaps(const Span& other) const {
      return std::max(begin, other.begin) < std::min(end, other.end);
    }
  };
  struct Argument {
    Tensor given;
    Span span;
    FirstBytes bytes;
    bool is_written = false, is_used_directly = false;
  };

  static Span span_of(const Tensor& x);

  std::vector<Argument> arguments_;
  std::unordered_map<const c10::TensorImpl*, size_t> numbers_;
};

} // namespace jagged
