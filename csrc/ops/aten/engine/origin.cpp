#include "ops/aten/engine/origin.h"

namespace jagged {

int64_t uses_of(const Tensor& x) {
  if (!is_jagged(x) || impl_of(x).guess()) {
    return kOpenToOthers;
  }
  // Values that x was made from, and that their maker has dropped.
  const Tensor& base = x.is_view() ? static_cast<const Tensor&>(x._base()) : x;
  const bool has_own_base = !base.is_nested() && !is_wrapper(base) && shares_memory(base, x) &&
                            torch::autograd::impl::is_tensor_stealable(base, 1);
  const size_t own = impl_of(x).own_references() + (has_own_base ? 1 : 0);
  const c10::Storage& memory = storage_beneath(x); // which cannot be resized if it is borrowed
  return memory.resizable() && memory.use_count() == own ? impl_of(x).uses() : kOpenToOthers;
}

Origin::Origin(const Tensor& copy, std::shared_ptr<Path> made_by)
    : contents(is_jagged(copy) ? Jagged{impl_of(copy).values(), structure_of(copy)}
                               : Jagged{without_history(copy), {}}),
      path(std::move(made_by)),
      variable_(copy.getIntrusivePtr()) {
  if (is_jagged(copy) && copy.is_view()) {
    base_ = Weak(copy._base().getIntrusivePtr());
  }
}

Tensor Origin::whole() const {
  if (Tensor alive(variable_.lock()); alive.defined()) {
    return alive;
  }
  const Tensor base(base_.lock());
  if (!base.defined()) {
    return as_tensor(contents);
  }
  const ReplayViews replay;
  const Tensor& own = contents.values;
  return wrap_view(
      {(is_jagged(base) ? unwrap_view(base).values : base)
           .as_strided_symint(own.sym_sizes(), own.sym_strides(), own.sym_storage_offset()),
       contents.structure});
}

void Origin::matches_root() {
  root_version = version_of(root);
  root_writes = write_count(root);
  root_uses = uses_of(root);
}

bool Origin::has_own_elements() const {
  return read_only_maker == nullptr ||
         (path->select &&
          TORCH_STATICALLY_KNOWN_TRUE(
              contents.values.unsafeGetTensorImpl()->sym_is_non_overlapping_and_dense()));
}

void Origin::for_each_source(c10::function_ref<void(const Tensor&, const Selector&)> visit) const {
  std::vector<const Path*> steps;
  const Selector select = [&](const Tensor& source) {
    return std::accumulate(steps.rbegin(), steps.rend(), source,
                           [](const Tensor& x, const Path* step) { return step->select(x); });
  };
  for (const Path* step = path.get(); step != nullptr; step = step->before.get()) {
    steps.push_back(step);
    if (!step->before) {
      visit(root, select);
    } else if (const OriginPtr copy = step->source.lock()) {
      visit(copy->whole(), select);
    }
  }
}

Tensor as_tensor(const Jagged& x) {
  return x.structure.raggedness ? wrap(x) : x.values;
}

Tensor values_like(const Tensor& x, const Structure& structure) {
  return structure.raggedness ? values_as("assignment", unwrap(x), structure) : x;
}

Tensor element_numbers(const Jagged& x) {
  const Tensor all = iota(x.values.sym_numel(), x.values.device());
  return as_tensor({all.view_symint(x.values.sym_sizes()), x.structure});
}

void write_here(const Tensor& target, c10::function_ref<void(const Jagged&)> body) {
  ++write_count(target);
  if (!is_jagged(target)) {
    return body({target, {}});
  }
  Jagged view = unwrap_view(target);
  if (!view.raggedness().has_holes()) {
    return body(view);
  }
  const Jagged real = view.packed();
  const Tensor copy = real.values.is_view() ? real.values.clone() : real.values;
  body({copy, real.structure});
  view.values.index_copy_(view.dim() - 1, view.raggedness().stored_rows(), copy);
}

std::atomic<uint32_t>& write_count(const Tensor& x) {
  static std::array<std::atomic<uint32_t>, 1021> counts;
  const auto address = reinterpret_cast<uintptr_t>(storage_beneath(x).unsafeGetStorageImpl());
  return counts[address % counts.size()];
}

} // namespace jagged
