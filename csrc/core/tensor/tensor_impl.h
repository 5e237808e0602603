#pragma once

#include "core/layout/structure.h"
#include "core/scope.h"

namespace jagged {

// The backend key, which makes torch treat a jagged tensor as a nested one.
constexpr c10::DispatchKey kJaggedKey = c10::DispatchKey::NestedTensorPrivateUse3;

// Set on a copy, such as x[:, ::2], that dense code expects to be a view; see
// ops/aten/engine/write.h.
struct Origin;
using OriginPtr = std::shared_ptr<Origin>;

// Set on a tensor whose batch dim was guessed from its size; see ops/aten/engine/undecided.h.
struct Guess {
  virtual ~Guess() = default;
  // Makes the guess final.
  virtual void settle() = 0;
  // Makes a detached copy of the tensor share this guess.
  virtual void extend_to(const Tensor& detached) = 0;
  // The tensor to use instead, if the guess has proved wrong. Otherwise undefined.
  virtual Tensor replacement() const = 0;
};
using GuessPtr = std::shared_ptr<Guess>;

// A jagged tensor. It is the autograd variable; its values are plain data, with which it shares its
// storage and version counter. Under torch.func it is the variable of its values' outermost level.
class JaggedImpl final : public c10::TensorImpl {
 public:
  // `values` must be a tensor that nobody else holds, with no autograd history.
  static Tensor make(Tensor values, Structure structure);

  JaggedImpl(Tensor values, Structure structure);

  const Tensor& values() const {
    count_use();
    return values_;
  }
  // How often the tensor has given out its memory. Nobody has written to memory that it alone holds
  // while this stays the same, whether torch counts such a write or not.
  uint32_t uses() const { return uses_.load(std::memory_order_relaxed); }
  void count_use() const { uses_.store(uses() + 1, std::memory_order_relaxed); }
  // How many of the storage's references are its own, or 0 if others hold its values.
  size_t own_references() const { return values_.use_count() == 1 ? 2 : 0; }
  const Structure& structure() const { return structure_; }
  const OriginPtr& origin() const { return origin_; }
  void set_origin(OriginPtr origin) { origin_ = std::move(origin); }
  const GuessPtr& guess() const { return guess_; }
  void set_guess(GuessPtr guess) { guess_ = std::move(guess); }
  // The size of a dim that would have been guessed to be the batch if it had the batch's size, or
  // 0.
  int64_t open_size() const { return open_size_; }
  void set_open_size(int64_t size) { open_size_ = size; }
  // The scope that made the tensor, if its batch is hidden.
  const ScopePtr& scope() const { return scope_; }
  void set_scope(ScopePtr scope) { scope_ = std::move(scope); }
  // Whether the tensor has outlived its scope, and now reads as a result; see current().
  bool is_left_over() const { return scope_ && scope_->shows_batch(); }
  // A new tensor on the same memory, with no autograd history and no guess.
  Tensor detached(const c10::VariableVersion& version) const;
  // The same, but it counts as no use. It must only be read.
  Tensor peek(const c10::VariableVersion& version) const;

  c10::intrusive_ptr<TensorImpl> shallow_copy_and_detach(const c10::VariableVersion& version,
                                                         bool allow_metadata_change) const override;
  c10::intrusive_ptr<TensorImpl> shallow_copy_and_detach(c10::VariableVersion&& version,
                                                         bool allow_metadata_change) const override;
  void shallow_copy_from(const c10::intrusive_ptr<TensorImpl>& other) override;
  void release_resources() override;

 protected:
  int64_t dim_custom() const override;
  int64_t size_custom(int64_t d) const override;
  int64_t numel_custom() const override;
  int64_t storage_offset_custom() const override;
  at::IntArrayRef sizes_custom() const override;
  at::IntArrayRef strides_custom() const override;
  SymIntArrayRef sym_sizes_custom() const override;
  SymIntArrayRef sym_strides_custom() const override;
  SymInt sym_numel_custom() const override;
  SymInt sym_storage_offset_custom() const override;
  c10::SymBool sym_is_contiguous_custom(at::MemoryFormat format) const override;
  c10::SymBool sym_is_non_overlapping_and_dense_custom() const override { return false; }
  bool is_strides_like_custom(at::MemoryFormat) const override { return false; }
  at::Layout layout_custom() const override;

 private:
  const char* tensorimpl_type_name() const override { return "JaggedImpl"; }

  // What a tensor that is left over reads as, without autograd history.
  const Tensor& result() const;

  Tensor values_;
  mutable std::atomic<uint32_t> uses_ = 0;
  Structure structure_;
  OriginPtr origin_;
  GuessPtr guess_;
  int64_t open_size_ = 0;
  ScopePtr scope_;
  Lazy<SymShape> sizes_, strides_;
  Lazy<Tensor> result_;
};

// The number of dims that a channels-last format is for, and 0 for any other format. The values of
// such a jagged tensor have their first dim innermost.
inline int64_t rank_for(at::MemoryFormat format) {
  return format == at::MemoryFormat::ChannelsLast     ? 4
         : format == at::MemoryFormat::ChannelsLast3d ? 5
                                                      : 0;
}

inline bool is_jagged(const Tensor& tensor) {
  return tensor.defined() && tensor.key_set().has(kJaggedKey);
}

inline bool is_jagged(const IValue& value) {
  return value.isTensor() && is_jagged(value.toTensor());
}

inline JaggedImpl& impl_of(const Tensor& tensor) {
  TORCH_CHECK(is_jagged(tensor), "expected a native jagged tensor, but got a ", tensor.toString());
  return *static_cast<JaggedImpl*>(tensor.unsafeGetTensorImpl());
}

inline const Structure& structure_of(const Tensor& tensor) {
  return impl_of(tensor).structure();
}

inline BatchPosition position_of(const Tensor& tensor) {
  return structure_of(tensor).batch;
}

inline bool has_hidden_batch(const Tensor& tensor) {
  return is_jagged(tensor) && position_of(tensor).is_hidden();
}

// The tensor, or what stands for it: its replacement if its Guess has proved wrong, and a view that
// shows its batch if it has outlived its scope. That view may be dense. Code outside a rule must
// call this before it reads the values or the structure.
Tensor current(const Tensor& tensor);

} // namespace jagged
