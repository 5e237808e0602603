#include "core/tensor/tensor_impl.h"

#include "core/layout/ragged_size.h"
#include "core/tensor/hiding.h"
#include "core/tensor/marks.h"
#include "core/tracing/front_end.h"

namespace jagged {
namespace {

c10::DispatchKeySet keys_for(const Tensor& values) {
  return c10::DispatchKeySet({kJaggedKey, kRuleKey}) |
         (values.key_set() & c10::autocast_dispatch_keyset);
}

} // namespace

JaggedImpl::JaggedImpl(Tensor values, Structure structure)
    : TensorImpl(keys_for(values), values.dtype(), values.device()),
      values_(std::move(values)),
      structure_(std::move(structure)) {
  set_custom_sizes_strides(SizesStridesPolicy::CustomSizes);
  set_custom_layout(true);
  storage_ = storage_beneath(values_);
  if (!is_inference()) {
    set_version_counter(values_.unsafeGetTensorImpl()->version_counter());
  }
}

Tensor JaggedImpl::make(Tensor values, Structure structure) {
  TORCH_CHECK_NOT_IMPLEMENTED(
      !(is_wrapper(values) || is_in_transform()) || !is_opaque(innermost(values)),
      "torch.func cannot trace or functionalize jagged tensors");
  TORCH_CHECK_NOT_IMPLEMENTED(
      !structure.has_levels() || structure.are_levels_in_order(),
      "a list of lists must have its batch in dim 0, and each level before the lists that it "
      "holds. To work on each inner list, use x.flatten(0, 1)");
  if (values.key_set().has(kRuleKey)) {
    values = is_mapped(values) ? unmarked_alias(values) : std::move(values);
    set_marks(values, {});
  }
  // The constructor adds the autograd keys by the thread's mode, but they must follow the values.
  std::optional<c10::InferenceMode> mode;
  if (values.is_inference() != c10::InferenceMode::is_enabled()) {
    mode.emplace(values.is_inference());
  }
  Tensor tensor = at::detail::make_tensor<JaggedImpl>(std::move(values), std::move(structure));
  mode.reset();
  if (Scope* scope = position_of(tensor).is_hidden() ? Scope::current() : nullptr) {
    impl_of(tensor).scope_ = scope->shared_from_this();
  }
  if (structure_of(tensor).raggedness->opaque()) {
    tensor.sym_sizes(); // Symbols can only be made while the tracer's mode is active.
  }
  if (const FrontEnd* binding = front_end.load()) {
    binding->adopt(tensor);
  }
  return tensor;
}

Tensor current(const Tensor& tensor) {
  if (is_jagged(tensor) && impl_of(tensor).is_left_over()) {
    return as_result(*impl_of(tensor).scope(), tensor);
  }
  if (is_jagged(tensor) && impl_of(tensor).guess()) {
    if (const Tensor replacement = impl_of(tensor).guess()->replacement(); replacement.defined()) {
      return current(replacement);
    }
  }
  return tensor;
}

const Tensor& JaggedImpl::result() const {
  return result_.get([&] {
    const auto self = c10::intrusive_ptr<TensorImpl>::reclaim_copy(const_cast<JaggedImpl*>(this));
    const at::AutoDispatchBelowADInplaceOrView no_reference_back;
    return as_result(*scope_, Tensor(self));
  });
}

Tensor JaggedImpl::detached(const c10::VariableVersion& version) const {
  count_use();
  return peek(version);
}

Tensor JaggedImpl::peek(const c10::VariableVersion& version) const {
  Tensor copy =
      make(is_mapped(values_)
               ? values_
               : Tensor(values_.unsafeGetTensorImpl()->shallow_copy_and_detach(version, true)),
           structure_);
  impl_of(copy).set_origin(origin_);
  impl_of(copy).set_scope(scope_);
  impl_of(copy).set_open_size(open_size_);
  return copy;
}

c10::intrusive_ptr<c10::TensorImpl> JaggedImpl::shallow_copy_and_detach(
    const c10::VariableVersion& version, bool allow_metadata_change) const {
  if (const Tensor other = guess_ ? guess_->replacement() : Tensor(); other.defined()) {
    return other.unsafeGetTensorImpl()->shallow_copy_and_detach(version, allow_metadata_change);
  }
  if (is_left_over()) {
    return result().unsafeGetTensorImpl()->shallow_copy_and_detach(version, allow_metadata_change);
  }
  if (c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::PreDispatch) &&
      !c10::impl::tls_is_dispatch_key_excluded(c10::DispatchKey::PreDispatch)) {
    // torch.export knows a tensor only as the result of an op, and factories return such a copy.
    const auto self = c10::intrusive_ptr<TensorImpl>::reclaim_copy(const_cast<JaggedImpl*>(this));
    return Tensor(self).detach().unsafeReleaseIntrusivePtr();
  }
  Tensor copy = detached(version);
  if (guess_) {
    guess_->extend_to(copy);
  }
  copy.unsafeGetTensorImpl()->set_allow_tensor_metadata_change(allow_metadata_change);
  return copy.unsafeReleaseIntrusivePtr();
}

c10::intrusive_ptr<c10::TensorImpl> JaggedImpl::shallow_copy_and_detach(
    c10::VariableVersion&& version, bool allow_metadata_change) const {
  const c10::VariableVersion held = std::move(version);
  return shallow_copy_and_detach(held, allow_metadata_change);
}

// x.data = other
void JaggedImpl::shallow_copy_from(const c10::intrusive_ptr<TensorImpl>& other) {
  const Tensor given = current(Tensor(other));
  const JaggedImpl& source = impl_of(given);
  TORCH_CHECK(!is_wrapper(values_) && !is_wrapper(source.values_),
              "cannot set the data of a tensor inside a torch.func transform");
  for (const GuessPtr& guess : {std::exchange(guess_, nullptr), source.guess_}) {
    if (guess) {
      guess->settle();
    }
  }
  count_use();
  values_ = Tensor(
      source.values().unsafeGetTensorImpl()->shallow_copy_and_detach(version_counter(), true));
  structure_ = source.structure_;
  origin_ = source.origin_;
  scope_ = source.scope_;
  storage_ = source.storage_;
  data_type_ = source.data_type_;
  device_opt_ = source.device_opt_;
  sizes_.reset();
  strides_.reset();
  result_.reset();
}

void JaggedImpl::release_resources() {
  TensorImpl::release_resources();
  values_.reset();
  origin_.reset();
  guess_.reset();
  scope_.reset();
  result_.reset();
}

int64_t JaggedImpl::dim_custom() const {
  return is_left_over() ? result().dim() : values_.dim() + 1 - structure_.batch.hidden_dims();
}

at::Layout JaggedImpl::layout_custom() const {
  return is_left_over() ? result().layout() : at::kJagged;
}

SymIntArrayRef JaggedImpl::sym_sizes_custom() const {
  // A transform asks this of a tensor before it wraps it, and would then apply dense rules to it.
  TORCH_CHECK_NOT_IMPLEMENTED(!is_in_transform() || serves_transforms,
                              "torch.func needs torch_jagged.enable() for jagged tensors");
  if (is_left_over()) {
    return result().sym_sizes();
  }
  return sizes_.get([&] {
    SymShape sizes = concat({structure_.batch_size()}, values_.sym_sizes());
    for (int64_t d = 1; d < std::ssize(sizes); ++d) {
      if (structure_.is_ragged(d)) {
        sizes[d] = ragged_size(structure_.along(d));
      }
    }
    return structure_.batch.shown(sizes);
  });
}

SymIntArrayRef JaggedImpl::sym_strides_custom() const {
  if (is_left_over()) {
    return result().sym_strides();
  }
  return strides_.get([&] {
    const SymInt batch_stride =
        ragged_stride(structure_.along(structure_.dim), values_.sym_stride(structure_.dim - 1));
    return structure_.batch.shown(concat({batch_stride}, values_.sym_strides()));
  });
}

int64_t JaggedImpl::size_custom(int64_t d) const {
  return sym_size_custom(d).guard_int(__FILE__, __LINE__);
}

at::IntArrayRef JaggedImpl::sizes_custom() const {
  if (!kCanExcuseGradientLayout && is_accumulating_gradient()) {
    return {}; // autograd only compares them to warn
  }
  if (is_left_over()) {
    return result().sizes();
  }
  if (scope_ && scope_.get() == Scope::watching()) {
    scope_->refuse("it passes a tensor to code that needs integer sizes");
  }
  TORCH_CHECK_NOT_IMPLEMENTED(false, "this needs integer sizes, which a jagged tensor of shape ",
                              sym_sizes_custom(), " lacks");
}

at::IntArrayRef JaggedImpl::strides_custom() const {
  return is_left_over() ? result().strides() : sizes_custom();
}

SymInt JaggedImpl::sym_numel_custom() const {
  if (is_left_over()) {
    return result().sym_numel();
  }
  if (structure_.batch.is_hidden() && !structure_.raggedness->opaque()) {
    return product(sym_sizes_custom()); // each sequence has its own count
  }
  SymShape sizes(values_.sym_sizes().begin(), values_.sym_sizes().end());
  if (structure_.raggedness->has_holes()) {
    sizes[structure_.dim - 1] = structure_.raggedness->packed()->row_count();
  }
  return product(sizes);
}

int64_t JaggedImpl::numel_custom() const {
  return sym_numel_custom().guard_int(__FILE__, __LINE__);
}

SymInt JaggedImpl::sym_storage_offset_custom() const {
  return values_.sym_storage_offset();
}

int64_t JaggedImpl::storage_offset_custom() const {
  return values_.storage_offset();
}

c10::SymBool JaggedImpl::sym_is_contiguous_custom(at::MemoryFormat format) const {
  if (is_left_over()) {
    return result().is_contiguous(format);
  }
  // contiguous() must part a copy that stands for a view from its original.
  if (structure_.raggedness->has_holes() || origin_) {
    return false;
  }
  if (format == at::MemoryFormat::Contiguous) {
    return values_.is_contiguous_or_false();
  }
  const BatchPosition position = structure_.batch;
  return (position.is_first() || position.is_hidden()) && dim() > 0 && dim() == rank_for(format) &&
         values_.movedim(position.hidden_dims(), -1).is_contiguous_or_false();
}

} // namespace jagged
