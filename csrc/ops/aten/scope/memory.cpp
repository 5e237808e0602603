#include "ops/aten/scope/memory.h"

namespace jagged {
namespace {

WeakStorage weak_storage_of(const Tensor& x) {
  return storage_beneath(x).getWeakStorageImpl();
}

struct LeftBehind {
  std::mutex mutex;
  std::atomic<bool> is_empty = true;
  std::unordered_map<StorageKey, WeakStorage> storages;
};

// Never destroyed, since that could come after Python's end.
LeftBehind& left_behind() {
  static auto& all = *new LeftBehind();
  return all;
}

} // namespace

Memory::Block* Memory::find(StorageKey key) {
  const auto found = blocks_.find(key);
  return found != blocks_.end() ? &found->second : nullptr;
}

Memory::Block& Memory::block_of(const Tensor& x) {
  if (Block* known = find(storage_of(x))) {
    return *known;
  }
  prune(blocks_, most_blocks_, [](const Block& block) { return block.storage.expired(); });
  return blocks_
      .emplace(storage_of(x), Block{.storage = weak_storage_of(x), .is_dense = !is_jagged(x)})
      .first->second;
}

bool Memory::copy_for_each(const Tensor& x, int64_t batch) {
  if (is_wrapper(x) || x._fw_grad(0).defined()) {
    return false;
  }
  const Tensor base = base_of(x);
  const auto count = static_cast<int64_t>(x.storage().nbytes() / x.itemsize());
  // A storage that cannot be resized is NumPy's too.
  if (base.dtype() != x.dtype() || x.is_conj() || x.is_neg() || is_opaque(x) ||
      !x.storage().resizable() || (base.requires_grad() && base.is_leaf())) {
    return false;
  }
  std::erase_if(copies_, [](const auto& entry) { return entry.second.storage.expired(); });
  const at::AutoGradMode keeps_history(!c10::InferenceMode::is_enabled());
  const Tensor rows = base.as_strided({count}, {1}, 0).repeat({batch, 1});
  copies_.emplace(storage_of(x),
                  Copies{weak_storage_of(x), decltype(Copies::base)(base.getIntrusivePtr()),
                         rows.is_view() ? rows.clone() : rows});
  return true;
}

Tensor Memory::own_copy(const Tensor& x) const {
  const auto found = copies_.find(storage_of(x));
  if (found == copies_.end()) {
    return {};
  }
  if (is_jagged(x)) {
    Scope::current()->refuse("it uses a view of a tensor that it has filled since");
  }
  if (x.retains_grad() ||
      (x.requires_grad() && !x.is_leaf() && !x.grad_fn()->tensor_pre_hooks().empty())) {
    Scope::current()->refuse("it hooks the gradient of a tensor that it has filled");
  }
  const Tensor& rows = found->second.rows;
  if (x.dtype() != rows.dtype() || x.is_conj() || x.is_neg() ||
      x.storage().nbytes() != rows.size(1) * x.itemsize()) {
    Scope::current()->refuse("it resizes, or views as another type, a tensor that it has filled");
  }
  if (x.requires_grad() && !rows.requires_grad()) {
    Scope::current()->refuse("it gives a history of its own to a tensor that it has filled");
  }
  const ReplayViews replay;
  return as_uniform((x.requires_grad() || !rows.requires_grad() ? rows : rows.detach())
                        .as_strided_symint(concat({rows.size(0)}, x.sym_sizes()),
                                           concat({rows.size(1)}, x.sym_strides()),
                                           x.storage_offset()));
}

void Memory::pass_history_back() const {
  namespace autograd = torch::autograd::impl;
  for (const auto& [key, copies] : copies_) {
    if (const Tensor base(copies.base.lock());
        base.defined() && records_gradient(copies.rows) && !base.is_inference()) {
      // Without the first edge, own_copy() would take the tensor for a detached one.
      autograd::set_gradient_edge(base, autograd::gradient_edge(copies.rows));
      autograd::set_gradient_edge(base, autograd::gradient_edge(own_copy(base)));
      autograd::bump_version(base); // its views then follow
    }
  }
}

std::vector<std::pair<Tensor, Tensor>> Memory::give_up_copies() {
  std::vector<std::pair<Tensor, Tensor>> pairs;
  for (const auto& [key, copies] : copies_) {
    if (const Tensor base(copies.base.lock());
        base.defined() && base.requires_grad() <= copies.rows.requires_grad() &&
        base.storage().nbytes() == copies.rows.size(1) * base.itemsize()) {
      pairs.emplace_back(base, own_copy(base));
    }
    if (const auto storage = copies.storage.lock()) {
      storage->release_data_and_set_meta_custom_data_ptr_error_msg_(
          "batched: this is a view of a tensor that got a value for each sequence after the view "
          "was made. Return it from the function, or make the view after the write");
    }
  }
  copies_.clear();
  return pairs;
}

void mark_left_behind(const Tensor& x) {
  LeftBehind& all = left_behind();
  const std::scoped_lock lock(all.mutex);
  std::erase_if(all.storages, [](const auto& entry) { return entry.second.expired(); });
  all.storages.emplace(storage_of(x), weak_storage_of(x));
  all.is_empty = false;
}

bool is_left_behind(StorageKey key) {
  LeftBehind& all = left_behind();
  if (all.is_empty) {
    return false;
  }
  const std::scoped_lock lock(all.mutex);
  return all.storages.contains(key);
}

} // namespace jagged
