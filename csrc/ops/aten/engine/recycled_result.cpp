#include "ops/aten/engine/recycled_result.h"

#include "ops/aten/engine/registry.h"
#include "ops/jagged/recycling.h"

#include <ATen/autocast_mode.h>

namespace jagged {
namespace {

using c10::DispatchKey;
using c10::OperatorHandle;

// Only a form with a kernel of its own: the others compute a result and then copy it.
const OperatorHandle* out_form_of(const OperatorHandle& op) {
  static const auto forms = [] {
    std::unordered_map<OperatorHandle, OperatorHandle> all;
    for (const auto& [form, entry] : rule_entries()) {
      if (entry.plain && entry.plain->hasTag(at::Tag::pointwise) &&
          form.schema().returns().size() == 1 && form.schema().arguments().back().is_out() &&
          form.hasKernelForDispatchKey(DispatchKey::CPU)) {
        all.emplace(*entry.plain, form);
      }
    }
    return all;
  }();
  const auto found = forms.find(op);
  return found == forms.end() ? nullptr : &found->second;
}

// The operand that has the result's shape, if the result is large and would be contiguous.
Tensor model_of_result(const Call& call) {
  const Tensor* largest = nullptr;
  bool fits = true;
  call.for_each_tensor([&](const Tensor& x) {
    fits = fits && is_plain_on_cpu(x);
    largest = fits && (largest == nullptr || x.numel() > largest->numel()) ? &x : largest;
  });
  if (!fits || largest == nullptr || largest->nbytes() < kLeastRecycledBytes) {
    return {};
  }
  call.for_each_tensor([&](const Tensor& x) {
    fits = fits && x.is_contiguous() && !may_be_differentiated(x) &&
           at::is_expandable_to(x.sizes(), largest->sizes());
  });
  return fits ? *largest : Tensor();
}

} // namespace

Results finish_recycling(Call& call) {
  const Tensor model = at::GradMode::is_enabled() ? Tensor() : model_of_result(call);
  const OperatorHandle* form = model.defined() ? out_form_of(call.op()) : nullptr;
  // Autocast passes over an out= form.
  if (form == nullptr || at::autocast::is_autocast_enabled(at::kCPU)) {
    return call.finish();
  }
  Call for_dtype = call;
  for_dtype.map_tensors([](const Tensor& x) { return x.dim() == 0 ? x : x.new_empty({0}); });
  Tensor result = new_recycled(for_dtype.finish().tensor(), model.sym_sizes());
  call.arguments().emplace_back(result);
  Call(*form, std::move(call.arguments())).finish();
  return result;
}

} // namespace jagged
