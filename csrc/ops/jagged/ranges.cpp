#include "ops/jagged/ranges.h"

#include "core/layout/required_ops.h"
#include "ops/jagged/define.h"
#include "ops/jagged/sequences.h"

namespace jagged {
namespace {

// Where each sequence lies among `rows` other rows.
class Ranges {
 public:
  Ranges(const char* op, const Sequences& sequences, const Tensor& starts, const SymInt& rows,
         at::Device device, bool ordered)
      : sequences_(sequences), ordered_(ordered) {
    check_index_vector(op, "starts", starts, device);
    TORCH_CHECK(expect(starts.sym_size(0).sym_eq(sequences.batch())), op,
                ": expected a start for each of the ", sequences.batch(),
                " sequences that the offsets describe, but got ", starts.sym_size(0));
    if (is_opaque(starts)) {
      return;
    }
    starts_ = cast(starts, at::kLong).contiguous();
    limit_ = rows.expect_int();
    if (const kernels::DeviceKernels* table = sequences.backend().device) {
      table->check_ranges(op, sequences.kernel_rows(starts_), for_kernel(), ordered);
      return;
    }
    const Tensor host = on_host(starts_);
    const auto offsets = sequences.host();
    ordered_ = true;
    int64_t reached = 0;
    for (int64_t i = 0; const int64_t start : numbers(host)) {
      const int64_t length = offsets[i + 1] - offsets[i];
      TORCH_CHECK(start >= 0 && start <= limit_ && length <= limit_ - start, op,
                  ": ranges must lie within ", limit_, " rows, but range ", i, " starts at ", start,
                  " and has length ", length);
      ordered_ = ordered_ && start >= reached;
      reached = start + length;
      ++i;
    }
  }

  kernels::Ranges for_kernel() const { return {starts_.const_data_ptr<int64_t>(), limit_}; }
  // Whether they are known to ascend without overlap. On a device, only the caller can say so.
  bool ordered() const { return ordered_; }

  Tensor row_numbers() const {
    const Tensor& offsets = sequences_.offsets();
    return prim::broadcast(starts_ - starts_of(offsets), offsets, sequences_.total()) +
           iota(sequences_.total(), offsets.device());
  }

 private:
  const Sequences& sequences_;
  Tensor starts_;
  int64_t limit_ = 0;
  bool ordered_;
};

kernels::Filler filler_of(const at::Scalar& fill, at::ScalarType dtype) {
  kernels::Filler filler{};
  if (!fill.equal(0) || (fill.isFloatingPoint() && std::signbit(fill.toDouble()))) {
    const auto count = static_cast<int64_t>(filler.size() / c10::elementSize(dtype));
    std::memcpy(filler.data(), at::full({count}, fill, dtype).const_data_ptr(), filler.size());
  }
  return filler;
}

Tensor take_ranges(const Backend& backend, const Tensor& source, const Tensor& starts,
                   const Tensor& offsets, SymInt rows, bool ordered) {
  constexpr const char* kOp = "jagged::_take_ranges";
  const Sequences sequences(backend, kOp, offsets, rows, source);
  const Ranges ranges(kOp, sequences, starts, source.sym_size(0), source.device(), ordered);
  Tensor out = new_rows(source, {rows});
  if (is_complete(out)) {
    return out;
  }
  // Making a large strided source contiguous could cost far more than the rows that are wanted.
  if (backend.kernels == nullptr || (!source.is_contiguous() && source.size(0) > 2 * out.size(0))) {
    return at::index_select_out(out, source, 0, ranges.row_numbers());
  }
  backend.kernels->take_ranges(sequences.byte_rows(out), ranges.for_kernel(),
                               source.contiguous().const_data_ptr(), out.data_ptr());
  return out;
}

Tensor put_ranges(const Backend& backend, const Tensor& values, const Tensor& starts,
                  const Tensor& offsets, SymInt rows, const at::Scalar& fill, bool ordered) {
  constexpr const char* kOp = "jagged::_put_ranges";
  const Sequences sequences(backend, kOp, offsets, values);
  const Ranges ranges(kOp, sequences, starts, rows, values.device(), ordered);
  Tensor out = new_rows(values, {rows});
  if (is_complete(out)) {
    return out;
  }
  if (backend.kernels == nullptr || !ranges.ordered() || sequences.count() == 0) {
    const Tensor targets = ranges.row_numbers();
    return (fill.equal(0) ? out.zero_() : out.fill_(fill).index_fill_(0, targets, 0))
        .index_add_(0, targets, values);
  }
  backend.kernels->put_ranges(sequences.byte_rows(out), ranges.for_kernel(),
                              values.contiguous().const_data_ptr(),
                              filler_of(fill, out.scalar_type()), out.data_ptr());
  return out;
}

Gradients take_derivative(const Recorded& r) {
  return {prim::put_ranges(r.grad, r[1], r[2], r.shapes[0][0], 0, r.arguments[4].toBool())};
}

Gradients put_derivative(const Recorded& r) {
  return {prim::take_ranges(r.grad, r[1], r[2], r.shapes[0][0], r.arguments[5].toBool())};
}

Tensor cat(const Backend& backend, at::TensorList values, at::TensorList offsets) {
  constexpr const char* kOp = "jagged::cat";
  TORCH_CHECK(!values.empty() && values.size() == offsets.size(), kOp,
              ": expected offsets for each of one or more values, but got ", values.size(),
              " values and ", offsets.size(), " offsets");
  std::vector<Sequences> parts;
  SymInt rows = 0;
  for (size_t i = 0; i < values.size(); ++i) {
    parts.emplace_back(backend, kOp, offsets[i], values[i]);
    check_matches(kOp, "each piece", values[i],
                  concat({values[i].sym_size(0)}, values[0].sym_sizes().slice(1)), values[0]);
    parts[0].require_same_batch(parts[i]);
    rows += values[i].sym_size(0);
  }
  Tensor out = new_rows(values[0], {rows});
  if (is_complete(out)) {
    return out;
  }
  Tensor total = parts[0].offsets();
  for (size_t i = 1; i < parts.size(); ++i) {
    total = total + parts[i].offsets();
  }
  if (backend.kernels == nullptr) {
    Tensor starts = starts_of(total);
    for (size_t i = 0; i < values.size(); ++i) {
      out.index_copy_(0, Ranges(kOp, parts[i], starts, rows, out.device(), true).row_numbers(),
                      values[i]);
      starts = starts + parts[i].lengths();
    }
    return out;
  }
  std::vector<Tensor> held;
  std::vector<kernels::Piece> pieces;
  for (size_t i = 0; i < values.size(); ++i) {
    pieces.push_back({parts[i].offsets().const_data_ptr<int64_t>(), parts[i].total(),
                      held.emplace_back(values[i].contiguous()).const_data_ptr()});
  }
  kernels::Rows layout = parts[0].byte_rows(out);
  layout.offsets = total.const_data_ptr<int64_t>();
  layout.total = layout.longest = out.size(0);
  backend.kernels->interleave(layout, pieces, out.data_ptr());
  return out;
}

Gradients cat_derivative(const Recorded& r) {
  const size_t count = r.arguments.size() / 2;
  Tensor starts = cast(starts_of(r[count]), at::kLong);
  for (size_t i = 1; i < count; ++i) {
    starts = starts + starts_of(r[count + i]);
  }
  Gradients gradients;
  for (size_t i = 0; i < count; ++i) {
    gradients.push_back(r.wanted[i]
                            ? prim::take_ranges(r.grad, starts, r[count + i], r.shapes[i][0], true)
                            : Tensor());
    starts = starts + lengths_of(r[count + i]);
  }
  return gradients;
}

} // namespace

std::vector<Definition> ranges_primitives() {
  return {
      define(prim::take_ranges,
             "(Tensor source, Tensor starts, Tensor offsets, SymInt rows, bool ordered=False) -> "
             "Tensor",
             take_ranges, {take_derivative}, Trait::ByColumns),
      define(prim::put_ranges,
             "(Tensor values, Tensor starts, Tensor offsets, SymInt rows, Scalar fill, bool "
             "ordered=False) -> Tensor",
             put_ranges, {put_derivative}, Trait::ByColumns),
      define(prim::cat, "(Tensor[] values, Tensor[] offsets) -> Tensor", cat, {cat_derivative},
             Trait::ByColumns),
  };
}

} // namespace jagged
