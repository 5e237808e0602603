#include "ops/aten/scope/journal.h"

#include <ATen/MemoryOverlap.h>

namespace jagged {

void Journal::keep(const Tensor& x) {
  const Tensor& stored = stored_elements(x);
  if (is_wrapper(stored) || x._fw_grad(0).defined()) { // whose derivatives could not be put back
    Scope::current()->refuse("it writes to a tensor of a transform that it did not make");
  }
  if (stored.layout() != at::kStrided || stored.is_nested() || is_opaque(stored) ||
      !stored.has_storage() || at::has_internal_overlap(stored) == at::MemOverlap::Yes) {
    return;
  }
  std::vector<int64_t> place{reinterpret_cast<intptr_t>(stored.const_data_ptr()),
                             stored.element_size()};
  std::ranges::copy(stored.sizes(), std::back_inserter(place));
  std::ranges::copy(stored.strides(), std::back_inserter(place));
  if (kept_.insert(std::move(place)).second) {
    const Tensor region = stored.variable_data();
    const Tensor base = base_of(x);
    entries_.push_back(
        {region, region.clone(), base, {base.grad_fn(), static_cast<uint32_t>(base.output_nr())}});
  }
}

void Journal::keep_memory_of(const Tensor& x) {
  if (!is_jagged(x)) {
    moved_.emplace_back(x, x.variable_data());
  }
}

void Journal::undo() {
  for (auto entry = moved_.rbegin(); entry != moved_.rend(); ++entry) {
    entry->first.set_data(entry->second);
  }
  for (auto entry = entries_.rbegin(); entry != entries_.rend(); ++entry) {
    {
      const c10::InferenceMode mode(entry->region.is_inference());
      entry->region.copy_(entry->before);
    }
    if (entry->base.grad_fn() != entry->history.function) {
      torch::autograd::impl::set_gradient_edge(entry->base, entry->history);
    }
  }
  *this = {};
}

std::vector<Tensor> Journal::regions() const {
  std::vector<Tensor> all;
  std::ranges::transform(entries_, std::back_inserter(all), &Entry::region);
  std::ranges::transform(moved_, std::back_inserter(all), &std::pair<Tensor, Tensor>::first);
  return all;
}

} // namespace jagged
