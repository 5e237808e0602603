// The parts of a split batch get copies of the arguments, and so does the loop. A write to a copy
// reaches the caller's memory only after the call, and a write to that memory never reaches a copy.
// So an argument that changes during such a call must be the code's only way to its memory.
//
// All parts share one record. It ignores the order of uses, since the parts run in no given order.
#pragma once

#include "ops/aten/scope/memory.h"

namespace jagged {

class Aliases {
 public:
  // For the caller's own tensor. Every argument must get its number before the code runs.
  size_t number_of(const Tensor& argument);
  // Both raise if the code now has two ways to memory that changes.
  void write_to_copy(size_t number);
  void use_directly(const Tensor& x, bool writes);

 private:
  // From a tensor's first byte to its last, in its storage.
  struct Span {
    size_t begin = 0, end = std::numeric_limits<size_t>::max();
    bool overlaps(const Span& other) const {
      return std::max(begin, other.begin) < std::min(end, other.end);
    }
  };
  struct Argument {
    Tensor given;
    StorageKey storage = nullptr;
    Span span;
    bool is_written = false, is_used_directly = false;
  };

  static Span span_of(const Tensor& x);

  std::vector<Argument> arguments_;
  std::unordered_map<const c10::TensorImpl*, size_t> numbers_;
  std::unordered_map<StorageKey, std::vector<size_t>> numbers_on_storage_;
};

} // namespace jagged
