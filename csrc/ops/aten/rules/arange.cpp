// torch.arange with a ragged size among its bounds. The result has a hidden batch dim.
#include "core/layout/ragged_size.h"
#include "core/tensor/wrap.h"
#include "core/tracing/untraced_op.h"

namespace jagged {
namespace {

using at::Scalar;
using std::optional;

bool is_ragged_bound(const Scalar& bound) {
  return bound.isSymInt() && is_ragged(bound.toSymInt());
}

Tensor positions(const Scalar& start, const Scalar& end, const Scalar& step,
                 optional<at::ScalarType> dtype, optional<at::Device> device) {
  const std::array bounds{start, end, step};
  TORCH_CHECK(std::ranges::any_of(bounds, is_ragged_bound),
              "_arange: expected a ragged bound, but got ", start, ", ", end, " and ", step);
  const bool is_whole = std::ranges::none_of(bounds, &Scalar::isFloatingPoint);
  const auto equals = [](const Scalar& bound, int64_t number) {
    return !bound.isSymbolic() && bound.equal(number);
  };
  const SymInt model = std::ranges::find_if(bounds, is_ragged_bound)->toSymInt();
  const auto on_device = [&](const RaggednessPtr& lengths) {
    return device ? lengths->to(at::empty({0}, *device).device()) : lengths;
  };
  RaggednessPtr lengths;
  Tensor values;
  if (equals(start, 0) && equals(step, 1)) {
    lengths = on_device(raggedness_of(model)->packed());
    values = lengths->positions();
  } else {
    const auto each = [&](const Scalar& bound, bool from_host) {
      const at::ScalarType exact = is_whole ? at::kLong : at::kDouble;
      const Tensor own = values_of(is_ragged_bound(bound) ? bound.toSymInt() : model);
      const Tensor read = from_host ? on_host(own) : own;
      return is_ragged_bound(bound) ? cast(read, exact) : at::full_like(read, bound, exact);
    };
    // Counting on the host saves a wait for the device.
    const Tensor home = values_of(model);
    const bool is_known = !is_opaque(home) && !is_watched();
    const Tensor first = each(start, is_known), last = each(end, is_known),
                 stride = each(step, is_known);
    require((stride != 0).logical_and((last - first) * stride.sign() >= 0),
            "arange: the step must lead from the start to the end, but these are {0}, {1} and {2} "
            "for sequence {}",
            {stride, first, last});
    const Tensor counts =
        is_whole ? -(first - last).div(stride, "floor") : ((last - first) / stride).ceil();
    lengths = on_device(Raggedness::from_lengths(cast(counts, at::kLong))->to(home.device()));
    const auto per_row = [&](const Scalar& bound) {
      return lengths->spread(each(bound, false).to(lengths->device()));
    };
    values = lengths->positions() * per_row(step) + per_row(start);
  }
  return wrap(
      {cast(values, dtype.value_or(is_whole ? at::kLong : c10::get_default_dtype_as_scalartype())),
       {.raggedness = lengths->in_groups(groups_of(model)), .batch = BatchPosition::hidden()}});
}

} // namespace

// No argument of arange is a tensor, so no rule gets to see it.
TORCH_LIBRARY_FRAGMENT(jagged, m) {
  define_like_rule(
      m,
      "_arange(Scalar start, Scalar end, Scalar step, ScalarType? dtype, Device? device) -> Tensor",
      positions);
}

} // namespace jagged
