// Pooling over the last one, two or three dims.
#include "core/layout/required_ops.h"
#include "ops/aten/helpers/along.h"
#include "ops/aten/helpers/broadcast.h"
#include "ops/aten/helpers/per_sequence.h"
#include "ops/aten/helpers/windows.h"
#include "ops/jagged/reduce.h"

namespace jagged {
namespace {

// Without a dim for the channels, the dense op takes the batch for them, and so keeps it apart too.
Tensor pooled_input(Call& call, int64_t count) {
  Tensor x = call.tensor();
  TORCH_CHECK(x.dim() == count + 1 || x.dim() == count + 2, call.name(), ": the input must have ",
              count + 1, " or ", count + 2, " dims, but got shape ", x.sym_sizes());
  return x;
}

// On a tape, a mean counts the whole window along a ragged dim. This is the share that should
// count.
Tensor counted_share(const Tensor& means, int64_t dim, const Tensor& lengths, const Window& window,
                     bool with_padding) {
  const int64_t margin = with_padding ? window.before : 0;
  const Tensor first = coordinates(means, dim) * window.stride - window.before;
  const Tensor last = (first + window.size).minimum(as_column(lengths, means.dim()) + margin);
  return cast(last - first.clamp_min(-margin), means.scalar_type()) / window.size;
}

template <int64_t kDims>
Results pool(Call& call) {
  const Tensor x = pooled_input(call, kDims);
  const Structure structure = structure_of(x);
  const Dims sizes = option(call, "kernel_size", kDims, 0);
  const Windows windows = windows_of(call, sizes, sizes);
  for (const Window& window : windows) {
    TORCH_CHECK(2 * window.before <= window.size, call.name(),
                ": padding must be at most half the kernel size, but got ", window.before, " and ",
                window.size);
  }
  if (structure.ends_in_regular(kDims, x.dim())) {
    return on_values(call, kDims);
  }
  const bool gives_indices = call.schema().returns().size() == 2;
  if (gives_indices || !x.is_floating_point() || !suits_tape(x, windows)) {
    return per_sequence(call, structure.ragged_dims());
  }
  const std::optional<bool> with_padding = call.get<bool>("count_include_pad");
  const double fill = with_padding ? 0 : -std::numeric_limits<double>::infinity();
  Tensor result = slide(call.name(), x, windows, fill, [&](const Tensor& tape, const Windows& own) {
    set_options(call, own);
    return call.on(tape).tensor();
  });
  if (!with_padding || call.get<int64_t>("divisor_override")) {
    return result;
  }
  for (const int64_t dim : structure.ragged_dims()) {
    const Window& window = windows[dim - 2];
    if (window.ceil_mode || (!*with_padding && window.before > 0)) {
      result = result /
               counted_share(result, dim, structure.along(dim)->lengths(), window, *with_padding);
    }
  }
  return result;
}

// Each of `count` outputs along a ragged dim is a reduction over its own range of rows.
Results adaptive_along(Call& call, const Tensor& x, int64_t dim, const SymInt& size,
                       bool takes_largest) {
  const int64_t count = size.guard_int(__FILE__, __LINE__);
  TORCH_CHECK(count > 0, call.name(), ": the output size must be positive, but got ", count);
  const Along along(x, dim);
  along.lengths()->require_at_least(call.name(), 1);
  const Raggedness& segments = along.segments();
  const Tensor edges = segments.lengths().unsqueeze(1) * iota(count + 1, x.device());
  const Tensor firsts = edges.slice(1, 0, -1).div(count, "floor");
  const RaggednessPtr ranges =
      count == 1 ? segments.shared_from_this()
                 : Raggedness::from_lengths(
                       ((edges.slice(1, 1) + (count - 1)).div(count, "floor") - firsts).flatten());
  const Tensor rows =
      count == 1
          ? along.rows()
          : prim::take_ranges(along.rows(), (firsts + segments.starts().unsqueeze(1)).flatten(),
                              ranges->offsets(), ranges->row_count(), false);
  const auto shaped = [&](const Tensor& result) {
    return along.wrap_fixed(result.unflatten_symint(0, {segments.batch(), count})).contiguous();
  };
  if (!takes_largest) {
    return shaped(prim::mean(rows, ranges->offsets(), std::nullopt));
  }
  const Tensor positions = prim::argmax(rows, ranges->offsets(), std::nullopt);
  return {shaped(gather_segments(rows, *ranges, positions)),
          shaped(positions + as_column(firsts.flatten(), positions.dim()))};
}

template <int64_t kDims>
Results adaptive_pool(Call& call) {
  Tensor x = pooled_input(call, kDims);
  const Structure structure = structure_of(x);
  SymShape sizes = concat({}, call["output_size"].toSymIntVector());
  sizes = sizes.size() == 1 ? SymShape(kDims, sizes[0]) : sizes;
  TORCH_CHECK(sizes.size() == kDims, call.name(), ": output_size must have 1 or ", kDims,
              " numbers, but got ", SymIntArrayRef(sizes));
  if (!any_ragged(sizes) && structure.ends_in_regular(kDims, x.dim())) {
    return on_values(call, kDims);
  }
  const Dims dims = last_dims(x, kDims);
  const bool takes_largest = call.schema().returns().size() == 2;
  const Dims kept = ragged_dims_after(x, dims, sizes);
  if (!kept.empty() || (takes_largest && kDims > 1)) {
    return per_sequence(call, kept);
  }
  if (takes_largest) {
    return adaptive_along(call, x, dims[0], sizes[0], true);
  }
  // A mean can be taken one dim at a time.
  while (is_jagged(x)) {
    const int64_t dim = structure_of(x).last_dim();
    x = adaptive_along(call, x, dim, sizes[dim - dims[0]], false).tensor();
  }
  return kDims == std::ssize(structure.ragged_dims()) ? Results(x) : call.on(x);
}

const RuleTable kRules(
    "Convolution and pooling",
    {
        {"avg_pool1d max_pool1d", pool<1>, "D", kLayer},
        {"avg_pool2d max_pool2d", pool<2>, "D", kLayer},
        {"avg_pool3d max_pool3d", pool<3>, "D", kLayer},
        {"max_pool1d_with_indices", pool<1>, "L", kLayer},
        {"max_pool2d_with_indices", pool<2>, "L", kLayer},
        {"max_pool3d_with_indices", pool<3>, "L", kLayer},
        {"adaptive_avg_pool1d adaptive_max_pool1d", adaptive_pool<1>, "K", kLayer},
        {"adaptive_avg_pool2d _adaptive_avg_pool2d", adaptive_pool<2>, "K", kLayer},
        {"adaptive_avg_pool3d _adaptive_avg_pool3d", adaptive_pool<3>, "K", kLayer},
        {"adaptive_max_pool2d", adaptive_pool<2>, "L", kLayer},
        {"adaptive_max_pool3d", adaptive_pool<3>, "L", kLayer},
    });

} // namespace
} // namespace jagged
