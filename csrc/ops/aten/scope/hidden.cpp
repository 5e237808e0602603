#include "ops/aten/scope/hidden.h"

#include "ops/aten/helpers/broadcast.h"

namespace jagged {

Tensor hidden(const Tensor& x) {
  return is_jagged(x) ? x : for_each_sequence(x, Scope::current()->sym_batch());
}

Tensor number_of_each(const Tensor& numbers) {
  return as_uniform(numbers);
}

Tensor size_as_tensor(const SymInt& size, at::Device device) {
  return is_ragged(size) ? number_of_each(values_of(size).to(device))
                         : at::scalar_tensor(at::Scalar(size), at::device(device).dtype(at::kLong));
}

Tensor positions_in(const RaggednessPtr& lengths) {
  return wrap_hidden(lengths->positions(), lengths);
}

Tensor wrap_hidden(const Tensor& rows, const RaggednessPtr& lengths) {
  return wrap({rows, {.raggedness = lengths, .batch = BatchPosition::hidden()}});
}

Rows::Rows(const Tensor& x) {
  TORCH_CHECK_NOT_IMPLEMENTED(x.dim() > 0 && !any_ragged(x.sym_sizes().slice(1)),
                              "expected rows of a regular shape, but got shape ", x.sym_sizes());
  const Jagged all = make_ragged("rows", batch_first(hidden(x)), 1, Scope::current()->sym_batch());
  values = all.values;
  lengths = all.structure.raggedness;
  count_ = x.sym_size(0);
}

Tensor Rows::of(const Tensor& other) const {
  const Rows others(other);
  lengths->require_same_lengths("rows", *others.lengths);
  return others.values;
}

Tensor Rows::wrap(const Tensor& rows) const {
  return is_ragged(count_) ? wrap_hidden(rows, lengths)
                           : as_uniform(rows.unflatten_symint(0, {lengths->batch(), count_}));
}

Tensor with_batch_in(const Tensor& x, int64_t dim) {
  TORCH_CHECK_NOT_IMPLEMENTED(dim < x.dim() && is_number(x.sym_size(dim), 1),
                              "expected size 1 in dim ", dim, ", but got shape ", x.sym_sizes());
  return with_real_batch(hidden(x), dim);
}

Tensor with_one_in(const Tensor& batch, int64_t dim) {
  return is_jagged(batch) ? with_batch_of_one(batch)
                          : move_dim(with_batch_of_one(move_dim(batch, dim, 0)), 0, dim);
}

std::optional<Call> with_equal_lengths_regular(Call call) {
  bool changed = false;
  const auto regular = [&](const Tensor& x) {
    if (!has_hidden_batch(x) || position_of(x).is_uniform() || structure_of(x).box) {
      return x;
    }
    const Raggedness& own = *structure_of(x).raggedness;
    if (!own.known_uniform(own.facts().longest)) {
      return x;
    }
    changed = true;
    const Jagged all = unwrap(x);
    return as_uniform(
        move_dim(all.values.unflatten_symint(all.dim() - 1, {own.batch(), own.longest()}),
                 all.dim() - 1, 0));
  };
  for (size_t i = 0; i < call.arguments().size() && !call.returns_view(); ++i) {
    if (!call.writes(i)) {
      replace_tensors(call.arguments()[i], regular);
    }
  }
  call.map_ragged_sizes([&](const SymInt& size) {
    const auto [least, most] = at::aminmax(on_host(values_of(size)));
    changed = changed || least.equal(most);
    return least.equal(most) ? SymInt(most.item<int64_t>()) : size;
  });
  return changed ? std::optional(std::move(call)) : std::nullopt;
}

void needs(bool holds, const Call& call) {
  TORCH_CHECK_NOT_IMPLEMENTED(holds, call.name(), ": no rule covers these operands in a scope");
}

} // namespace jagged
