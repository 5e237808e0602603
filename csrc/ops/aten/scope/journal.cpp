#include "ops/aten/scope/journal.h"

#include <ATen/MemoryOverlap.h>

namespace jagged {

void Journal::keep(const Tensor& x) {
  const Tensor& stored = is_jagged(x) ? impl_of(x).values() : x;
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
    const Tensor base = x.is_view() ? Tensor(x._base()) : x;
    entries_.push_back(
        {region, region.clone(), base, {base.grad_fn(), static_cast<uint32_t>(base.output_nr())}});
  }
}

void Journal::undo() {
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
  return all;
}

} // namespace jagged
