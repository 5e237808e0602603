#pragma once

#include "core/tensor/wrap.h"

namespace jagged {

// What tensors held before a scope's code wrote to them, so that the code can start again.
class Journal {
 public:
  // Before a write. Only now is anything copied.
  void keep(const Tensor& x);
  // Before the tensor gets other memory.
  void keep_memory_of(const Tensor& x);
  // Puts back the elements and the autograd history. No version counter sees it.
  void undo();
  // The memory that was written to, and the tensors that got other memory.
  std::vector<Tensor> regions() const;

 private:
  struct Entry {
    Tensor region, before;
    Tensor base;
    torch::autograd::Edge history;
  };

  std::vector<Entry> entries_;
  std::vector<std::pair<Tensor, Tensor>> moved_; // each tensor, and its memory before
  std::set<std::vector<int64_t>> kept_;          // the address, sizes and strides of each region
};

} // namespace jagged
