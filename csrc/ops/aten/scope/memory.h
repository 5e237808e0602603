// What a scope knows of the memory that its code uses. Views share an entry, since it is kept for
// each storage.
#pragma once

#include "core/tensor/hiding.h"

namespace jagged {

using StorageKey = const c10::StorageImpl*;
using WeakStorage = c10::weak_intrusive_ptr<c10::StorageImpl>;

// Null for a tensor with no storage.
inline StorageKey storage_of(const Tensor& x) {
  return storage_beneath(x).unsafeGetStorageImpl();
}

class Memory {
 public:
  struct Block {
    WeakStorage storage;
    bool is_made = false;    // by the scope's code, or as a copy for it
    bool holds_data = false; // that came from the sequences' elements, and not their sizes alone
    bool is_dense = false;   // so all sequences share it, also through a view that is hidden
    int64_t written_at = 0;
    // For a copy that stands for a view: what it was made from, and when it last matched that.
    StorageKey source = nullptr;
    int64_t copied_at = 0;
    // For the copy of an argument that a part of a split batch gets: its number in Aliases.
    std::optional<size_t> argument = std::nullopt;
  };

  Block* find(StorageKey key);
  // The tensor must have a storage.
  Block& block_of(const Tensor& x);
  int64_t tick() { return ++clock_; }

  // Gives each sequence its own copy of a dense tensor's storage, and says whether that could be
  // done. From then on, own_copy() of any view of that storage is the same view of the copies.
  bool copy_for_each(const Tensor& x, int64_t batch);
  // Undefined if the storage has no such copies.
  Tensor own_copy(const Tensor& x) const;
  bool has_copies() const { return !copies_.empty(); }
  // After a write: shows autograd the copies' history on the dense tensors too, since an
  // autograd.Function reads that without an op.
  void pass_history_back() const;
  // Ends the use of the copies. Returns each dense tensor that still exists, with its own_copy().
  // Any later read of those storages raises.
  std::vector<std::pair<Tensor, Tensor>> give_up_copies();

 private:
  struct Copies {
    WeakStorage storage;
    c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> base;
    Tensor rows; // (batch, the storage's elements)
  };

  std::unordered_map<StorageKey, Block> blocks_;
  size_t most_blocks_ = 0;
  std::unordered_map<StorageKey, Copies> copies_;
  int64_t clock_ = 0;
};

// A tensor that a call left on a module holds the values of that call's sequences. These two mark
// it, so that no later call takes it for a tensor that all sequences share.
void mark_left_behind(const Tensor& x);
bool is_left_behind(StorageKey key);

} // namespace jagged
