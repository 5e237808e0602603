#include "core/tensor/hiding.h"

namespace jagged {

namespace {

// A scope asks for the same one op after op.
Structure one_row_each(const Tensor& x) {
  thread_local RaggednessPtr last;
  const bool may_share = Scope::current() != nullptr && x.is_cpu() && !is_watched();
  if (may_share && (!last || last->batch() != x.size(0))) {
    const c10::InferenceMode for_any_mode(false);
    last = Raggedness::uniform(x.size(0), 1, x.device());
  }
  return {.raggedness = may_share ? last : Raggedness::uniform(x.sym_size(0), 1, x.device()),
          .batch = BatchPosition::uniform()};
}

} // namespace

Tensor as_uniform(const Tensor& x) {
  return wrap_view({x, one_row_each(x)});
}

Tensor reading_batch_first(const Tensor& x) {
  Jagged read = unwrap(x);
  const bool is_dense = std::exchange(read.structure.batch, kFirst).is_uniform();
  return is_dense ? read.values : wrap(read);
}

Tensor new_with_batch_hidden(const Tensor& x) {
  if (!is_jagged(x)) {
    return wrap({x, one_row_each(x)});
  }
  Jagged result = unwrap(x);
  result.structure.batch = BatchPosition::hidden();
  return wrap(result);
}

Tensor for_each_sequence(const Tensor& shared, const SymInt& batch) {
  const ReplayViews replay;
  return as_uniform(shared.expand_symint(concat({batch}, shared.sym_sizes())));
}

Tensor with_batch_of_one(const Tensor& x) {
  const ReplayViews replay;
  if (!is_jagged(x)) {
    return as_uniform(x.unsqueeze(1));
  }
  Jagged view = unwrap_view(x);
  if (const BatchPosition position = view.structure.batch; !position.is_hidden()) {
    view = {view.values.unsqueeze(position.dim()), view.structure.after_insert(position.dim() + 1)};
    view.structure.batch = BatchPosition::hidden();
  }
  return view_of(x, view);
}

Tensor with_real_batch(const Tensor& x, std::optional<int64_t> one) {
  const ReplayViews replay;
  Jagged view = unwrap_view(x);
  if (view.structure.batch.is_uniform()) {
    return one ? move_dim(view.values.squeeze(*one + 1), 0, *one) : view.values;
  }
  return view_of(x, with_real_batch(std::move(view), one));
}

Jagged with_real_batch(Jagged x, std::optional<int64_t> one) {
  if (one) {
    x = {x.values.squeeze(*one), x.structure.after_remove({*one + 1})};
  }
  x.structure.batch = BatchPosition::at(one.value_or(0));
  return x;
}

Tensor reading_real_batch(const Tensor& x) {
  return position_of(x).is_uniform() ? unwrap(x).values.squeeze(1)
                                     : wrap(with_real_batch(unwrap(x), 0));
}

Tensor new_batch_of_one(const Tensor& x) {
  if (!is_jagged(x) || !position_of(x).is_first()) {
    return with_batch_of_one(x);
  }
  Jagged result = unwrap(x);
  result.structure = result.structure.after_insert(1);
  result.structure.batch = BatchPosition::hidden();
  return wrap({result.values.unsqueeze(0), result.structure});
}

Tensor as_result(const Scope& scope, const Tensor& x) {
  const Enter as_its_code_saw_it(nullptr, true);
  Tensor result = with_real_batch(x, scope.place_of_batch(x));
  // Autograd cannot record a write to a base that is stored as jagged but now reads as dense. With
  // this mark it refuses one.
  if (const Tensor base = base_of(result);
      is_jagged(base) && position_of(base).is_uniform() && result.is_view()) {
    torch::autograd::impl::get_view_autograd_meta(result)->set_creation_meta(
        torch::autograd::CreationMeta::MULTI_OUTPUT_NODE);
  }
  return result;
}

} // namespace jagged
