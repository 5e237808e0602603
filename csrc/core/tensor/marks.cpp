#include "core/tensor/marks.h"

#include "core/tracing/front_end.h"

namespace jagged {
namespace {

// Copies of a tensor that no op makes, such as x.data, share it.
struct Meta final : c10::BackendMeta {
  Marks marks;
  explicit Meta(Marks own) : marks(std::move(own)) {}
};

// torch lets only a subclass change a tensor's keys.
struct Keys : c10::TensorImpl {
  static c10::DispatchKeySet& of(const Tensor& x) {
    return x.unsafeGetTensorImpl()->*&Keys::key_set_;
  }
};

} // namespace

const Marks* marks_of(const Tensor& x) {
  const c10::BackendMeta* meta = x.unsafeGetTensorImpl()->get_backend_meta();
  return meta != nullptr && typeid(*meta) == typeid(Meta) ? &static_cast<const Meta*>(meta)->marks
                                                          : nullptr;
}

void set_marks(const Tensor& x, Marks marks) {
  c10::TensorImpl& impl = *x.unsafeGetTensorImpl();
  const bool is_marked = !marks.empty();
  if (impl.get_backend_meta() != nullptr && marks_of(x) == nullptr) {
    return; // the place is taken by its device's backend
  }
  if (is_marked || impl.get_backend_meta() != nullptr) {
    impl.set_backend_meta(is_marked ? c10::make_intrusive<Meta>(std::move(marks)) : nullptr);
  }
  if (!is_jagged(x)) {
    Keys::of(x) = is_marked ? impl.key_set().add(kRuleKey) : impl.key_set().remove(kRuleKey);
    if (const FrontEnd* binding = is_marked ? front_end.load() : nullptr) {
      binding->meet_marked_tensor();
    }
  }
}

Tensor unmarked_alias(const Tensor& x) {
  const c10::impl::ExcludeDispatchKeyGuard below(kRuleKey);
  Tensor alias = x.alias();
  set_marks(alias, {});
  return alias;
}

const OriginPtr& origin_of(const Tensor& x) {
  static const OriginPtr none;
  if (is_jagged(x)) {
    return impl_of(x).origin();
  }
  const Marks* marks = marks_of(x);
  return marks != nullptr ? marks->origin : none;
}

void set_origin(const Tensor& x, OriginPtr origin) {
  if (is_jagged(x)) {
    return impl_of(x).set_origin(std::move(origin));
  }
  Marks marks = marks_of(x) != nullptr ? *marks_of(x) : Marks();
  marks.origin = std::move(origin);
  set_marks(x, std::move(marks));
}

} // namespace jagged
