#include "ops/aten/helpers/windows.h"

#include "core/layout/required_ops.h"
#include "ops/aten/helpers/broadcast.h"

namespace jagged {
namespace {

using Op = c10::function_ref<Tensor(const Tensor&, const Windows&)>;

Tensor strides_in(const Tensor& count, const Window& window) {
  return count.div(window.stride, "floor");
}

// How far a last window may reach beyond the padding.
int64_t slack_of(const Window& window) {
  return window.ceil_mode ? window.stride - 1 : 0;
}

Tensor slide_along(std::string_view name, const Jagged& x, Windows windows, const at::Scalar& fill,
                   Op op) {
  Window& on_tape = windows[x.dim() - x.rank() + windows.size()];
  const Window window = on_tape;
  on_tape.before = on_tape.after = 0;
  const RaggednessPtr outputs = window.outputs(name, x.structure.raggedness);
  const int64_t gap = window.before + window.after + slack_of(window) + window.stride - 1;
  // Where each sequence's outputs begin.
  const Tensor slots = starts_of(offsets_of(strides_in(x.raggedness().lengths() + gap, window)));
  const Tensor tape =
      prim::put_ranges(x.rows(), slots * window.stride + window.before, x.offsets(),
                       x.raggedness().row_count() + x.batch() * gap + window.span(), fill, true);
  const Tensor dense = op(move_dim(tape, 0, x.dim() - 1).unsqueeze(0), windows);
  const Tensor rows = prim::take_ranges(move_dim(dense.squeeze(0), x.dim() - 1, 0), slots,
                                        outputs->offsets(), outputs->row_count(), true);
  return wrap(Jagged::from_rows(rows, x.structure.with(outputs)));
}

// x is (batch, channels, height, width), with the width as its minor dim.
Tensor slide_over(std::string_view name, const Jagged& x, const Windows& windows,
                  const at::Scalar& fill, Op op) {
  const Window &down = windows[0], &across = windows[1];
  const Box& input = *x.structure.box;
  const RaggednessPtr heights = down.outputs(name, input.side(0));
  const RaggednessPtr widths = across.outputs(name, input.side(1));
  const Tensor cells = x.rows().squeeze(2);
  const auto run = [&](const Tensor& tape) { // (height, length, channels) to (length, channels)
    const Windows on_tape{{down.size}, {across.size, across.stride, across.dilation}};
    return op(tape.unsqueeze(0).permute({0, 3, 1, 2}), on_tape)
        .permute({0, 2, 3, 1})
        .squeeze({0, 1});
  };
  const auto wrapped = [](const Tensor& rows, const Structure& structure) {
    return wrap(Jagged::from_rows(rows.unsqueeze(2), structure));
  };
  if (down.size * across.size == 1 && heights == input.side(0) && widths == input.side(1)) {
    return wrapped(run(cells.unsqueeze(0)), x.structure);
  }

  // A stretch begins with padding, which also serves the end of the stretch before it.
  const Tensor& width = input.side(1)->lengths();
  const Tensor spans = derived(width, widths->lengths(), [&](const Tensor& in, const Tensor& out) {
    const Tensor reach = (out - 1) * across.stride + (across.span() - across.before);
    return strides_in(reach.maximum(in + across.before) + (across.stride - 1), across)
               .maximum(out) *
           across.stride;
  });
  const RaggednessPtr stretches = Box::of({heights, Raggedness::from_lengths(spans)})->lines();
  const auto per_line = [&](const Tensor& each) { return heights->spread(each).unsqueeze(1); };

  // (lines, the window's height), and then (the tape's length, the window's height).
  const Tensor line = (heights->positions() * down.stride - down.before).unsqueeze(1) +
                      iota(down.size, cells.device()) * down.dilation;
  const Tensor is_real = (line >= 0).logical_and(line < per_line(input.side(0)->lengths()));
  const Tensor starts =
      stretches->spread(per_line(input.cells()->starts()) + line * per_line(width));
  const Tensor column = (stretches->positions() - across.before).unsqueeze(1);
  const Tensor is_inside =
      (column >= 0).logical_and(column < stretches->spread(is_real * per_line(width)));
  const at::Scalar filler(cells.sym_size(0));
  const Tensor index =
      at::constant_pad_nd((starts + column).masked_fill(is_inside.logical_not(), filler).t(),
                          {0, across.span()}, filler);
  const Tensor source = at::cat({cells, cells.new_full_symint({1, cells.sym_size(1)}, fill)});
  const Tensor dense =
      run(source.index_select(0, index.flatten()).unflatten_symint(0, index.sym_sizes()));

  const BoxPtr output = Box::of({heights, widths});
  return wrapped(prim::take_ranges(dense, strides_in(stretches->starts(), across),
                                   output->lines()->offsets(), output->cells()->row_count(), true),
                 Structure::of(output, {2, 3}));
}

} // namespace

RaggednessPtr Window::outputs(std::string_view op, const RaggednessPtr& lengths) const {
  const int64_t padding = before + after + slack_of(*this);
  lengths->require_at_least(op, std::max<int64_t>(span() - padding, 1));
  if (stride == 1 && padding + 1 == span()) {
    return lengths;
  }
  return Raggedness::from_lengths(derived(lengths->lengths(), [&](const Tensor& each) {
    const Tensor counts = strides_in(each + (padding - span()), *this) + 1;
    return ceil_mode ? counts.minimum(strides_in(each + (before - 1), *this) + 1) : counts;
  }));
}

Dims option(Call& call, const char* name, int64_t count, int64_t otherwise) {
  Dims given;
  if (const IValue* value = call.find(name); value != nullptr && value->isList()) {
    for (const SymInt& number : value->toSymIntVector()) {
      given.push_back(number.guard_int(__FILE__, __LINE__));
    }
  }
  TORCH_CHECK(given.size() <= 1 || std::ssize(given) == count, call.name(), ": ", name,
              " must have 1 or ", count, " numbers, but got ", at::IntArrayRef(given));
  return given.size() > 1 ? given : Dims(count, given.empty() ? otherwise : given[0]);
}

Windows windows_of(Call& call, at::IntArrayRef sizes, at::IntArrayRef default_strides) {
  const int64_t count = std::ssize(sizes);
  const Dims strides =
      call["stride"].toListRef().empty() ? Dims(default_strides) : option(call, "stride", count, 1);
  const Dims dilations = option(call, "dilation", count, 1);
  const Dims paddings = option(call, "padding", count, 0);
  Windows windows;
  for (int64_t i = 0; i < count; ++i) {
    TORCH_CHECK(
        sizes[i] > 0 && strides[i] > 0 && dilations[i] > 0 && paddings[i] >= 0, call.name(),
        ": kernel size, stride and dilation must be positive and padding not negative, but got ",
        sizes[i], ", ", strides[i], ", ", dilations[i], " and ", paddings[i]);
    windows.push_back({sizes[i], strides[i], dilations[i], paddings[i], paddings[i],
                       call.get<bool>("ceil_mode").value_or(false)});
  }
  return windows;
}

void set_options(Call& call, const Windows& windows) {
  for (const auto& [name, member] : {std::pair{"stride", &Window::stride},
                                     {"dilation", &Window::dilation},
                                     {"padding", &Window::before}}) {
    if (IValue* value = call.find(name); value != nullptr && value->isList()) {
      std::vector<int64_t> all;
      std::ranges::transform(windows, std::back_inserter(all), member);
      *value = all;
    }
  }
}

bool suits_tape(const Tensor& x, const Windows& windows) {
  const Structure& structure = structure_of(x);
  if (x.dim() != std::ssize(windows) + 2 || structure.is_ragged(1)) {
    return false;
  }
  if (!structure.box) {
    return true;
  }
  // A tape copies each line of an image several times, which large images do not repay.
  constexpr int64_t kMostCells = 1024;
  const Raggedness& cells = *structure.raggedness;
  return x.dim() == 4 && (cells.opaque() || windows[0].size == 1 || !x.is_cpu() ||
                          cells.row_count() <= cells.batch() * kMostCells);
}

Tensor slide(std::string_view name, const Tensor& x, const Windows& windows, const at::Scalar& fill,
             Op op) {
  return structure_of(x).box ? slide_over(name, unwrap(x).with_last(3), windows, fill, op)
                             : slide_along(name, unwrap(x), windows, fill, op);
}

Tensor with_regular_channels(Call& call, const Tensor& x) {
  if (!is_jagged(x) || !structure_of(x).is_ragged(1)) {
    return x;
  }
  const Raggedness& lengths = *structure_of(x).along(1);
  const SymInt channels = lengths.longest();
  lengths.require_length(call.name(), channels,
                         "dim 1 must hold the channels, as in (batch, channels, j)");
  return make_regular(unwrap(x), 1, channels);
}

} // namespace jagged
