// Convolution along ragged dims.
#include "ops/jagged/convolution.h"
#include "core/layout/required_ops.h"
#include "ops/aten/helpers/per_sequence.h"
#include "ops/aten/helpers/windows.h"
#include "ops/jagged/linear.h"
#include "ops/jagged/recycling.h"

namespace jagged {
namespace {

// oneDNN compiles code for each new shape, and nearly every batch has a tape of a new length. That
// takes longer than a small tape needs as one matrix product. Bad operands are left to the dense
// op.
bool suits_product(Call& call, const Tensor& tape, const Windows& windows) {
  constexpr int64_t kMostUnfolded = int64_t{1} << 21, kMostMultiplies = int64_t{1} << 27;
  const Tensor weight = call.tensor(1), bias = call.tensor("bias");
  const auto is_served = [](const Tensor& x) {
    return x.is_cpu() && !is_opaque(x) && x.scalar_type() == at::kFloat;
  };
  if (!is_served(tape) || !is_served(weight) || !call["padding"].isList() ||
      call["groups"].toSymInt() != 1 || weight.numel() == 0 || weight.size(1) != tape.size(1) ||
      (bias.defined() && !(is_served(bias) && bias.sizes() == weight.sizes().slice(0, 1)))) {
    return false;
  }
  int64_t most =
      std::min(kMostUnfolded / (weight.numel() / weight.size(0)), kMostMultiplies / weight.numel());
  for (int64_t d = 2; const Window& window : windows) {
    const int64_t room = tape.size(d++) + 2 * window.before - window.span();
    most = room < 0 ? 0 : most / (room / window.stride + 1);
  }
  return most > 0;
}

Tensor as_product(Call& call, const Tensor& tape, const Windows& windows) {
  const c10::impl::ExcludeDispatchKeyGuard keeps_dtype(c10::autocast_dispatch_keyset);
  const int64_t count = std::ssize(windows);
  Tensor cells = tape.squeeze(0).movedim(0, -1);
  if (std::ranges::any_of(windows, &Window::before)) {
    Dims amounts(2, 0);
    for (int64_t d = count - 1; d >= 0; --d) {
      amounts.append(2, windows[d].before);
    }
    cells = at::constant_pad_nd(cells, amounts);
  }
  // For each output, the cells in its window.
  const at::IntArrayRef sides = cells.sizes().slice(0, count);
  Tensor index = iota(c10::multiply_integers(sides), tape.device()).view(sides);
  for (int64_t d = 0; const Window& window : windows) {
    index = index.unfold(d++, window.span(), window.stride).slice(-1, 0, {}, window.dilation);
  }
  if (!std::ranges::all_of(windows, [](const Window& w) { return w.size * w.stride == 1; })) {
    cells = cells.flatten(0, -2).index_select(0, index.flatten()).unflatten(0, index.sizes());
  }
  const Tensor weight = call.tensor(1).movedim(1, -1).flatten(1);
  return at::linear(cells.flatten(count), weight, call.get<Tensor>("bias"))
      .movedim(-1, 0)
      .unsqueeze(0);
}

// In a long sequence with no padding, each window is a run of adjacent rows. So a product can read
// the windows where they lie, and needs no tape. Its derivative would have to copy them.
bool suits_windows_in_place(Call& call, const Tensor& x, const Windows& windows) {
  constexpr int64_t kLeastOutputs = 128; // of the average sequence
  const Tensor weight = call.tensor(1), bias = call.tensor("bias");
  const Tensor& values = impl_of(x).values();
  return x.dim() == 3 && !is_opaque(values) && !at::GradMode::is_enabled() &&
         call["padding"].isList() && call["groups"].toSymInt() == 1 && windows[0].before == 0 &&
         windows[0].dilation == 1 && weight.size(1) == values.size(0) &&
         values.size(1) >= kLeastOutputs * windows[0].stride * x.sym_size(0) && values.is_cpu() &&
         values.scalar_type() == at::kFloat && weight.size(0) >= 32 &&
         fits_linear_kernel(values.new_empty({1, weight[0].numel()}), weight.flatten(1), bias);
}

Tensor with_windows_in_place(Call& call, const Jagged& x, const Window& window) {
  const RaggednessPtr outputs = window.outputs(call.name(), x.structure.raggedness);
  const Tensor weight = call.tensor(1).movedim(1, -1).flatten(1).contiguous();
  const Tensor rows = x.rows().contiguous();
  const int64_t channels = rows.size(1);
  const Tensor starts = x.offsets().contiguous(), counts = outputs->lengths().contiguous();
  const Tensor result = new_recycled(rows, {outputs->row_count(), weight.size(0)});
  for (int64_t i = 0, done = 0; i < counts.numel(); done += numbers(counts)[i++]) {
    const Tensor windows =
        rows.as_strided({numbers(counts)[i], window.size * channels}, {window.stride * channels, 1},
                        rows.storage_offset() + numbers(starts)[i] * channels);
    result.narrow(0, done, windows.size(0))
        .copy_(prim::linear(windows, weight, call.get<Tensor>("bias")));
  }
  return wrap(Jagged::from_rows(result, x.structure.with(outputs)));
}

// The dense op, with the options that the call now has.
Tensor on_tape(Call& call, Tensor tape, bool transposed) {
  if (!is_opaque(tape) || tape.is_meta()) {
    return call.on(tape).tensor();
  }
  const Tensor weight = call.tensor(1);
  const int64_t count = tape.dim() - 2;
  const Dims dilations = option(call, "dilation", count, 1);
  if (call["padding"].isString() && call["padding"].toStringRef() == "same") {
    SymShape amounts;
    for (int64_t i = count - 1; i >= 0; --i) {
      const SymInt both = (weight.sym_size(i + 2) - 1) * dilations[i];
      amounts.append({both / 2, both - both / 2});
    }
    tape = at::constant_pad_nd_symint(tape, amounts);
  }
  Dims windows;
  for (const Dims& part : {option(call, "stride", count, 1), option(call, "padding", count, 0),
                           dilations, option(call, "output_padding", count, 0)}) {
    windows.append(part.begin(), part.end());
  }
  return prim::convolution(tape, weight, call.get<Tensor>("bias"), windows, transposed,
                           call["groups"].toSymInt().guard_int(__FILE__, __LINE__));
}

// For the weights' gradient of a 2-d convolution, oneDNN may compile code for every column. So a
// long tape runs as a batch of pieces, which overlap by as much as a window needs.
constexpr int64_t kOutputsOfPiece = 256;

bool suits_pieces(Call& call, const Tensor& tape, const Window& across) {
  return tape.dim() == 4 && tape.is_cpu() && !is_opaque(tape) && records_gradient(call.tensor(1)) &&
         across.before == 0 &&
         (call["padding"].isList() || call["padding"].toStringRef() == "valid") &&
         tape.size(3) > 8 * kOutputsOfPiece * across.stride + across.span();
}

Tensor in_pieces(Call& call, const Tensor& tape, const Window& across) {
  const int64_t outputs = (tape.size(3) - across.span()) / across.stride + 1;
  const int64_t count = (outputs + kOutputsOfPiece - 1) / kOutputsOfPiece;
  const int64_t step = kOutputsOfPiece * across.stride,
                width = step - across.stride + across.span();
  const Tensor columns =
      (iota(count, tape.device()).unsqueeze(1) * step + iota(width, tape.device()))
          .clamp_max(tape.size(3) - 1);
  const Tensor lines = iota(tape.size(2), tape.device()).unsqueeze(1) * tape.size(3);
  const Tensor index = columns.unsqueeze(1) + lines;
  const Tensor cells = tape.squeeze(0).movedim(0, -1).flatten(0, 1);
  const Tensor pieces = cells.index_select(0, index.flatten()).unflatten(0, index.sizes());
  const Tensor result =
      call.on(pieces.movedim(-1, 1)).tensor(); // (count, channels, height, outputs)
  return result.permute({2, 0, 3, 1})
      .flatten(1, 2)
      .narrow(1, 0, outputs)
      .movedim(-1, 0)
      .unsqueeze(0);
}

// The sequences lie on a tape with gaps, so wide that their outputs do not overlap.
Tensor transposed_along(Call& call, const Jagged& x, Windows windows) {
  const int64_t axis = x.dim() - 2;
  const Window window = windows[axis];
  const int64_t extra = option(call, "output_padding", std::ssize(windows), 0)[axis];
  const int64_t growth = window.span() + extra - 2 * window.before - window.stride;
  const Raggedness& own = x.raggedness();
  own.require_at_least(call.name(), std::max<int64_t>(-growth, 0) / window.stride + 1);
  const RaggednessPtr outputs = Raggedness::from_lengths(
      derived(own.lengths(), [&](const Tensor& each) { return each * window.stride + growth; }),
      own.row_count() * window.stride + x.batch() * growth);
  const int64_t gap = (window.span() + std::max<int64_t>(extra, 0)) / window.stride + 1;
  const Tensor slots = own.starts() + multiples(x.batch(), gap, own.offsets());
  const Tensor tape = prim::put_ranges(x.rows(), slots, x.offsets(),
                                       own.row_count() + x.batch() * gap + 1, 0, true);
  windows[axis].before = 0;
  set_options(call, windows);
  const Tensor dense = on_tape(call, move_dim(tape, 0, x.dim() - 1).unsqueeze(0), true);
  const Tensor rows = prim::take_ranges(move_dim(dense.squeeze(0), x.dim() - 1, 0),
                                        slots * window.stride + window.before, outputs->offsets(),
                                        outputs->row_count(), true);
  return wrap(Jagged::from_rows(rows, x.structure.with(outputs)));
}

// For padding that is given as a word.
void pad_by_name(Call& call, const Structure& structure, Windows& windows) {
  const std::string word = call["padding"].toStringRef();
  if (word == "valid") {
    return;
  }
  for (Window& window : windows) {
    TORCH_CHECK(word == "same" && window.stride == 1, call.name(),
                ": padding must be 'valid', or 'same' with a stride of 1, but got '", word,
                "' with stride ", window.stride);
    // With one ragged dim the dense op pads the front of the tape, and each gap serves both sides.
    window.before = structure.box ? (window.span() - 1) / 2 : 0;
    window.after = window.span() - 1 - window.before;
  }
  call["padding"] = structure.box ? "valid" : "same";
}

template <bool kTransposed>
Results convolution(Call& call) {
  const Tensor weight = call.tensor(1);
  TORCH_CHECK(is_jagged(call[0]) && !is_jagged(weight) && !is_jagged(call[2]) && weight.dim() > 2 &&
                  call.tensor().dim() == weight.dim(),
              call.name(),
              ": expected a jagged input of shape (batch, channels, ...) and a dense weight of as "
              "many dims, but got shapes ",
              call.tensor().sym_sizes(), " and ", weight.sym_sizes());
  Tensor x = with_regular_channels(call, call.tensor());
  if (!is_jagged(x)) {
    return call.on(x);
  }
  const Structure structure = structure_of(x);
  Dims sizes;
  for (const SymInt& size : weight.sym_sizes().slice(2)) {
    sizes.push_back(size.guard_int(__FILE__, __LINE__));
  }
  Windows windows = windows_of(call, sizes, Dims(sizes.size(), 1));
  const bool transposed = call.get<bool>("transposed").value_or(kTransposed);
  if (transposed && !structure.box) {
    return transposed_along(call, unwrap(x), windows);
  }
  if (transposed || !suits_tape(x, windows)) {
    call[0] = x.dim() == 4 ? x.contiguous(at::MemoryFormat::ChannelsLast) : x;
    return per_sequence(call, structure.ragged_dims(), kLayer.weights);
  }
  if (suits_windows_in_place(call, x, windows)) {
    return with_windows_in_place(call, unwrap(x), windows[0]);
  }
  if (call["padding"].isString()) {
    pad_by_name(call, structure, windows);
  }
  return slide(call.name(), x, windows, 0, [&](const Tensor& tape, const Windows& own) {
    set_options(call, own);
    return suits_product(call, tape, own)         ? as_product(call, tape, own)
           : suits_pieces(call, tape, own.back()) ? in_pieces(call, tape, own.back())
                                                  : on_tape(call, tape, false);
  });
}

const RuleTable kRules("Convolution and pooling",
                       {
                           {"conv1d conv2d conv3d convolution", convolution<false>, "D", kLayer},
                           {"conv_transpose1d conv_transpose2d conv_transpose3d", convolution<true>,
                            "D", kLayer},
                       });

} // namespace
} // namespace jagged
