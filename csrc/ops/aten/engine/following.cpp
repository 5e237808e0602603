#include "ops/aten/engine/following.h"

#include "ops/aten/engine/origin.h"

#include <ATen/TracerMode.h>
#include <torch/csrc/utils/torch_dispatch_mode.h>

#include <cstring>

namespace jagged {
namespace {

// x without the places at which `layout` shows an element again, as after expand.
Tensor without_repeats(Tensor x, const Tensor& layout) {
  for (int64_t d = 0; d < layout.dim(); ++d) {
    if (TORCH_STATICALLY_KNOWN_TRUE(layout.sym_stride(d).sym_eq(0)) &&
        !TORCH_STATICALLY_KNOWN_TRUE(layout.sym_size(d).sym_le(1))) {
      x = x.slice(d, 0, 1);
    }
  }
  return x;
}

// Whether a write has shown that the tensor's batch dim was guessed wrongly; see undecided.h.
bool is_replaced(const Tensor& x) {
  return is_jagged(x) && impl_of(x).guess() && impl_of(x).guess()->replacement().defined();
}

void require_readable(const Origin& origin, bool is_readable) {
  TORCH_CHECK(is_readable, "cannot read this result of ", origin.read_only_maker,
              ": it is a copy, and the original has changed since it was made. Make it again");
}

bool has_new_version(const Origin& origin) {
  // A wrapper's version does not count every write beneath it.
  return version_of(origin.root) != origin.root_version ||
         (is_wrapper(origin.contents.values) && write_count(origin.root) != origin.root_writes);
}

// Whether a write to the root has a gradient, which x must pass on. An optimiser's step has none.
bool needs_new_history(const Origin& origin, const Tensor& x) {
  if (!origin.records_gradients || !has_new_version(origin)) {
    return false;
  }
  const at::AutoGradMode as_when_made(true);
  const Tensor base = base_of(origin.root);
  const bool is_parameter =
      base.requires_grad() && base.is_leaf() && !is_wrapper(stored_elements(base));
  return !is_parameter && may_be_differentiated(origin.root) && !base.is_same(base_of(x));
}

// It compares the bits where it can, and in any case takes NaN for equal to NaN.
bool have_same_elements(const Tensor& a, const Tensor& b) {
  const auto is_plain = [](const Tensor& x) {
    return x.is_cpu() && !is_wrapper(x) && !x.key_set().has(c10::DispatchKey::Python) &&
           x.is_non_overlapping_and_dense() && !x.is_conj() && !x.is_neg();
  };
  if (a.dtype() != b.dtype() || a.sizes() != b.sizes()) {
    return false;
  }
  if (!is_plain(a) || !is_plain(b) || a.strides() != b.strides()) {
    return a.equal(b) || innermost(a.eq(b) | (a.ne(a) & b.ne(b))).all().item<bool>();
  }
  return a.numel() == 0 || std::memcmp(a.const_data_ptr(), b.const_data_ptr(), a.nbytes()) == 0;
}

// Our own reads of a root, which no dispatch mode should count or record as the user's.
struct Unseen {
  Enter in_rule{nullptr, true};
  torch::torch_dispatch_mode::StashTorchDispatchStackGuard no_modes;
  at::tracer::impl::NoTracerDispatchMode no_tracer;
};

// The root, for a read that the other copies of it need not take for a write.
Tensor for_reading(const Tensor& root) {
  return uses_of(root) == kOpenToOthers ? root
                                        : impl_of(root).peek(impl_of(root).version_counter());
}

Tensor selected_from(const Origin& origin, const Tensor& like_root) {
  Tensor selected;
  origin.for_each_source([&](const Tensor& source, const Selector& select) {
    if (source.is_same(origin.root)) {
      selected = values_like(select(like_root), origin.contents.structure);
    }
  });
  return selected;
}

// A loop over the rows of a copy must not compare all of it for each row. Returns whether x is such
// a small part, and now holds what the root does.
bool has_matching_part(Origin& origin, const Tensor& x) {
  constexpr int64_t kLeastParts = 8;
  const Tensor &memory = origin.contents.values, part = stored_elements(x);
  if (origin.read_only_maker != nullptr || part.numel() * kLeastParts > memory.numel() ||
      part.dtype() != memory.dtype() || part.is_conj() != memory.is_conj() ||
      part.is_neg() != memory.is_neg() || impl_of(origin.root).guess()) {
    return false;
  }
  const Unseen unseen;
  const Tensor root = for_reading(origin.root);
  const Jagged all{stored_elements(root), structure_of(root)};
  origin.compared_for_parts += memory.numel();
  if (origin.compared_for_parts < all.values.numel()) {
    return false;
  }
  const Tensor& places = origin.places.get([&] {
    const Tensor numbers = selected_from(origin, element_numbers(all));
    const Tensor alike = numbers.new_empty_strided(memory.sizes(), memory.strides());
    without_repeats(alike, memory).copy_(without_repeats(numbers, memory));
    return alike;
  });
  const Tensor now = all.values.take(places.as_strided(
      part.sizes(), part.strides(), part.storage_offset() - memory.storage_offset()));
  if (part.is_cpu()) {
    return have_same_elements(part.variable_data(), now);
  }
  // A write through `part` itself would be passed on to the root.
  const c10::InferenceMode mode(memory.is_inference());
  const Tensor own =
      memory.variable_data().as_strided(part.sizes(), part.strides(), part.storage_offset());
  without_repeats(own, part).copy_(without_repeats(now, part));
  return true;
}

bool is_untouched(const Origin& origin) {
  return origin.root_uses != kOpenToOthers && origin.root_uses == uses_of(origin.root);
}

bool may_differ(Origin& origin, const Tensor& x, Reading reading) {
  const Tensor& memory = origin.contents.values;
  if (is_opaque(memory)) {
    return has_new_version(origin);
  }
  // A compiler reads no real elements.
  if (c10::impl::TorchDispatchModeTLS::get_mode(c10::impl::TorchDispatchModeKey::FAKE)) {
    return false;
  }
  if (has_new_version(origin) || is_replaced(origin.root)) {
    return true;
  }
  if (is_wrapper(memory) || reading == Reading::Nothing || is_untouched(origin)) {
    return false;
  }
  if (origin.root_at_first.defined() && !origin.has_changed) {
    const Unseen unseen;
    return !have_same_elements(origin.root_at_first, stored_elements(origin.root));
  }
  return reading == Reading::All || !has_matching_part(origin, x);
}

// To compare on a device would be to wait for it, so there the version must do.
bool has_other_root(Origin& origin, Reading reading) {
  if (!origin.root_at_first.defined()) {
    return has_new_version(origin);
  }
  if (reading == Reading::Nothing || is_untouched(origin)) {
    return false;
  }
  const Unseen unseen;
  if (!have_same_elements(origin.root_at_first, stored_elements(for_reading(origin.root)))) {
    return true;
  }
  origin.matches_root();
  return false;
}

// Gives the copy what its selector now takes from the root.
void refresh(const Origin& origin, const Tensor& x, bool with_history) {
  const Enter in_rule(nullptr, true);
  const Tensor& memory = origin.contents.values;
  std::optional<c10::InferenceMode> inference;
  if (memory.is_inference() != c10::InferenceMode::is_enabled()) {
    inference.emplace(memory.is_inference());
  }
  const at::AutoGradMode mode(with_history);
  const bool is_counted = has_new_version(origin);
  std::optional<Unseen> unseen;
  if (!is_counted && !is_replaced(origin.root)) {
    unseen.emplace();
  }
  const Tensor now = selected_from(origin, unseen ? for_reading(origin.root) : origin.root);
  const bool has_history = is_counted && may_be_differentiated(now);
  // To compare on a device would be to wait for it.
  const bool compares = !has_history && !is_opaque(memory) && (memory.is_cpu() || is_counted);
  if (compares && have_same_elements(memory, now)) {
    return;
  }
  require_readable(origin, !is_replaced(x) && (!has_history || origin.has_own_elements()));
  if (has_history) {
    write_here(origin.whole(), [&](const Jagged& rows) { rows.values.copy_(now); });
  } else {
    ++write_count(memory);
    without_repeats(is_counted ? memory : memory.variable_data(), memory)
        .copy_(without_repeats(now, memory));
  }
  if (is_jagged(x) && impl_of(x).guess() && (compares || is_counted)) {
    impl_of(x).guess()->settle(); // no record of its making has this change
  }
}

} // namespace

void bring_up_to_date(const Tensor& x, Reading reading) {
  const OriginPtr& origin = origin_of(x);
  if (!origin || lacks_original(x) || origin->is_being_written || is_in_rule() ||
      (is_jagged(x) && impl_of(x).scope())) {
    return;
  }
  if (origin->read_only_maker == nullptr && is_replaced(x)) {
    return bring_up_to_date(current(x), reading);
  }
  // A backward pass needs what the forward pass saw, but a checkpoint makes copies of its own.
  const int pass = torch::autograd::get_current_graph_task_id();
  if (pass != -1 && pass != origin->backward_pass) {
    return;
  }
  bring_up_to_date(origin->root, reading);
  const bool needs_history = needs_new_history(*origin, x);
  const bool misses_history = needs_history && !origin->has_own_elements();
  require_readable(*origin, !misses_history || !at::GradMode::is_enabled());
  if (origin->is_fixed) {
    return require_readable(*origin, !needs_history && !has_other_root(*origin, reading));
  }
  if (origin->path->select && may_differ(*origin, x, reading)) {
    origin->has_changed = true;
    refresh(*origin, x, needs_history && !misses_history);
    if (!misses_history) {
      origin->matches_root();
    }
  }
}

void note_as_fresh(const Tensor& copy, const Tensor& x) {
  if (const OriginPtr& origin = origin_of(copy);
      origin && !origin_of(x) && origin->root.is_same(x)) {
    origin->root_uses = uses_of(x);
  }
}

void follow(const Tensor& copy, const Tensor& x, Selector select) {
  if (!is_jagged(copy) || !lacks_original(copy) || origin_of(copy) == origin_of(x)) {
    return;
  }
  // What shares its memory with x needs only that x is up to date.
  Selector as_user;
  if (!shares_memory(copy, x)) {
    as_user = [select = std::move(select)](const Tensor& whole) {
      const Enter outside(nullptr);
      return select(whole);
    };
  }
  const InRule in_rule;
  auto origin =
      std::make_shared<Origin>(copy, std::make_shared<Path>(std::move(as_user), nullptr, nullptr));
  origin->read_only_maker = origin_of(copy)->read_only_maker;
  origin->root = is_jagged(x) ? x : x.alias(); // which keeps its shape after x.t_()
  origin->matches_root();
  if (const Tensor all = stored_elements(x), own = stored_elements(copy);
      origin->path->select && x.is_cpu() && !is_opaque(all) && !is_opaque(own) &&
      !is_wrapper(all) && !is_wrapper(own) && all.numel() <= own.numel()) {
    const Unseen unseen;
    origin->root_at_first = all.variable_data().clone();
  }
  set_origin(copy, std::move(origin));
}

Tensor unless_changed(const Tensor& copy, const Tensor& x, const char* made_by) {
  const Unseen unseen;
  auto origin = std::make_shared<Origin>(copy, std::make_shared<Path>(nullptr, nullptr, nullptr));
  origin->read_only_maker = made_by;
  origin->is_fixed = true;
  origin->root = x;
  origin->matches_root();
  if (const Tensor all = stored_elements(x); all.is_cpu() && !is_opaque(all) && !is_wrapper(all)) {
    origin->root_at_first = all.variable_data().clone();
  }
  set_origin(copy, std::move(origin));
  return copy;
}

void follow_marks(const Tensor& copy, const Tensor& alias, const OriginPtr& origin_of_alias) {
  const OriginPtr& origin = origin_of(copy);
  if (origin && origin->root.defined() && !is_jagged(origin->root) && !origin_of(origin->root) &&
      shares_memory(origin->root, alias)) {
    set_origin(origin->root, origin_of_alias);
  }
}

} // namespace jagged
