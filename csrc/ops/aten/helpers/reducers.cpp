#include "ops/aten/helpers/reducers.h"

#include "ops/aten/helpers/along.h"
#include "ops/aten/helpers/per_sequence.h"
#include "ops/jagged/broadcast.h"
#include "ops/jagged/order.h"
#include "ops/jagged/reduce.h"

namespace jagged {

Tensor safe_root(const Tensor& total, double p) {
  if (!may_be_differentiated(total)) {
    return total.pow(1 / p);
  }
  const Tensor zero = total == 0;
  return total.masked_fill(zero, 1).pow(1 / p).masked_fill(
      zero, p > 0 ? 0 : std::numeric_limits<double>::infinity());
}

namespace reducers {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr std::nullopt_t kNoFill = std::nullopt;

// The input in the dtype that the call asks for, and that dtype again for the result.
Tensor input(Call& call, const Tensor& rows) {
  return cast(rows, call.get<at::ScalarType>("dtype").value_or(rows.scalar_type()));
}

Tensor output(Call& call, const Tensor& result) {
  return input(call, result);
}

// Half types take several steps in float32.
Tensor widened(const Tensor& rows) {
  return cast(rows, at::toOpMathType(rows.scalar_type()));
}

void check_inexact(Call& call, const Tensor& rows) {
  TORCH_CHECK(rows.is_floating_point() || rows.is_complex(), call.name(),
              ": the input must be floating point or complex, but got ", rows.scalar_type());
}

Tensor counts(const Raggedness& segments, const Tensor& like) {
  return as_column(segments.lengths(), like.dim());
}

Tensor without_nan(const Tensor& rows) {
  // Unlike masked_fill, nansum passes a NaN gradient on.
  return may_be_differentiated(rows) ? rows.unsqueeze(-1).nansum(-1)
                                     : rows.masked_fill(rows.isnan(), 0);
}

void require_rows(Call& call, const Raggedness& segments, const SymInt& least = 1) {
  segments.require_at_least(call.name(), least, Fault::Index);
}

// The order of each segment, and how many of its elements count. NaN sorts last.
struct Ranking {
  Tensor order, valid, size;

  Ranking(const Tensor& rows, const Raggedness& segments, Nan nan)
      : order(prim::argsort(rows, segments.offsets(), false)),
        valid(prim::sum(~rows.isnan(), segments.offsets(), kNoFill)),
        size(nan == Nan::IsSkipped ? valid.clamp_min(1) : counts(segments, rows).expand_as(valid)) {
  }
};

// Each segment's sum of squared distances from its mean. Two passes, so that a large mean does not
// cancel it.
struct Deviations {
  Tensor size, centre, squares;

  Deviations(const Tensor& x, const Raggedness& segments)
      : size(cast(counts(segments, x), c10::toRealValueType(x.scalar_type()))),
        centre(prim::mean(x, segments.offsets(), kNoFill)) {
    const Tensor& offsets = segments.offsets();
    const Tensor distance = prim::sub(x, centre, offsets);
    const auto square = [](const Tensor& t) {
      return t.is_complex() ? at::real(t * t.conj()) : t * t;
    };
    // The mean was rounded, and the distances' own sum says by how much.
    const Tensor sum = prim::sum(square(distance), offsets, kNoFill) -
                       square(prim::sum(distance.detach(), offsets, kNoFill)) / size;
    // clamp_min would stop a NaN gradient at 0.
    squares = may_be_differentiated(sum) ? sum.masked_fill(sum < 0, 0) : sum.clamp_min(0);
  }

  // For floats on the CPU. An empty segment has NaN in any precision.
  bool overflowed(const Raggedness& segments) const {
    const Tensor real = innermost(
        innermost(segments.facts().shortest > 0 ? squares : squares.masked_fill(size == 0, 0))
            .contiguous());
    return !std::ranges::all_of(std::span(real.const_data_ptr<float>(), real.numel()),
                                [](float sum) { return std::isfinite(sum); });
  }
};

} // namespace

Results sum(Call& call, const Tensor& rows, const Raggedness& segments) {
  return output(call, prim::sum(input(call, rows), segments.offsets(), kNoFill));
}

Results nansum(Call& call, const Tensor& rows, const Raggedness& segments) {
  return sum(call, without_nan(rows), segments);
}

Results prod(Call& call, const Tensor& rows, const Raggedness& segments) {
  return output(call, prim::prod(input(call, rows), segments.offsets(), kNoFill));
}

Results mean(Call& call, const Tensor& rows, const Raggedness& segments) {
  return prim::mean(input(call, rows), segments.offsets(), kNoFill);
}

Results nanmean(Call& call, const Tensor& rows, const Raggedness& segments) {
  const Tensor x = input(call, rows);
  check_inexact(call, x);
  return cast(prim::sum(widened(without_nan(x)), segments.offsets(), kNoFill) /
                  prim::sum(~x.isnan(), segments.offsets(), kNoFill),
              x.scalar_type());
}

Results extreme(Call& call, const Tensor& rows, const Raggedness& segments, End end) {
  return (end == End::Largest ? prim::amax : prim::amin)(rows, segments.offsets(),
                                                         call.get<at::Scalar>("fill"));
}

Results aminmax(Call&, const Tensor& rows, const Raggedness& segments) {
  return {prim::amin(rows, segments.offsets(), kNoFill),
          prim::amax(rows, segments.offsets(), kNoFill)};
}

Results arg_extreme(Call& call, const Tensor& rows, const Raggedness& segments, End end) {
  return (end == End::Largest ? prim::argmax : prim::argmin)(rows, segments.offsets(),
                                                             call.get<at::Scalar>("fill"));
}

Results extreme_with_index(Call& call, const Tensor& rows, const Raggedness& segments, End end) {
  const Tensor positions = arg_extreme(call, rows, segments, end).tensor();
  return {gather_segments(rows, segments, positions), positions};
}

Results truth(Call&, const Tensor& rows, const Raggedness& segments, End end) {
  const bool any = end == End::Largest;
  return cast((any ? prim::amax : prim::amin)(cast(rows, at::kBool), segments.offsets(), !any),
              rows.scalar_type() == at::kByte ? at::kByte : at::kBool);
}

Results count_nonzero(Call&, const Tensor& rows, const Raggedness& segments) {
  return prim::sum(cast(rows, at::kBool), segments.offsets(), kNoFill);
}

Results moments(Call& call, const Tensor& rows, const Raggedness& segments, bool root) {
  check_inexact(call, rows);
  // The dense op sums in double on the CPU. That shows only in very long sums, whose squares round
  // with a bias, and where a sum overflows.
  const bool may_widen =
      at::toOpMathType(rows.scalar_type()) == at::kFloat && rows.is_cpu() && !segments.opaque();
  const bool very_long = may_widen && rows.scalar_type() == at::kFloat && segments.longest() > 4096;
  Deviations deviations(very_long ? rows.to(at::kDouble) : widened(rows), segments);
  if (may_widen && !very_long && !is_opaque(deviations.squares) &&
      deviations.overflowed(segments)) {
    deviations = Deviations(rows.to(at::kDouble), segments);
  }
  const double correction = call.get<at::Scalar>("correction")
                                .value_or(call.get<bool>("unbiased").value_or(true))
                                .toDouble();
  const Tensor freedom = deviations.size - correction;
  Tensor variance = deviations.squares / freedom.clamp_min(0);
  if (correction > 1 && may_be_differentiated(rows) && !rows.is_complex()) {
    // With no degree of freedom, the dense derivative neither clamps nor passes through the mean.
    const Tensor centre = deviations.centre.detach();
    const Tensor distance = prim::sub(cast(rows, centre.scalar_type()), centre, segments.offsets());
    const Tensor unclamped = at::where(freedom > 0, deviations.squares,
                                       prim::sum(distance.square(), segments.offsets(), kNoFill)) /
                             freedom;
    variance = unclamped + at::where(freedom < 0, (variance - unclamped).detach(), 0);
  }
  const Tensor spread =
      cast(root ? safe_root(variance, 2) : variance, c10::toRealValueType(rows.scalar_type()));
  return call.schema().returns().size() == 2
             ? Results(spread, cast(deviations.centre, rows.scalar_type()))
             : Results(spread);
}

Results norm(Call& call, const Tensor& rows, const Raggedness& segments) {
  const double p =
      call.get<at::Scalar>(call.find("p") != nullptr ? "p" : "ord").value_or(2).toDouble();
  const Tensor x = input(call, rows);
  check_inexact(call, x);
  const Tensor& offsets = segments.offsets();
  const Tensor size = p == 2 && !x.is_complex() ? widened(x) : widened(x).abs();
  Tensor result;
  if (std::isinf(p)) {
    result = (p > 0 ? prim::amax : prim::amin)(size, offsets, kNoFill);
  } else if (p == 0) {
    result = prim::sum(size.sign(), offsets, kNoFill);
  } else if (p == 1) {
    result = prim::sum(size, offsets, kNoFill);
  } else {
    result =
        safe_root(prim::sum(p < 1 ? safe_root(size, 1 / p) : size.pow(p), offsets, kNoFill), p);
  }
  return cast(result, c10::toRealValueType(x.scalar_type()));
}

Results logsumexp(Call&, const Tensor& rows, const Raggedness& segments) {
  const at::ScalarType dtype = at::isIntegralType(rows.scalar_type(), true)
                                   ? at::get_default_dtype_as_scalartype()
                                   : rows.scalar_type();
  const Tensor x = cast(rows, at::toOpMathType(dtype));
  const Tensor peak =
      prim::amax(x.is_complex() ? at::real(x.detach()) : x.detach(), segments.offsets(), 0);
  const Tensor shift = cast(peak.masked_fill(peak.abs() == kInfinity, 0), x.scalar_type());
  return cast(
      prim::sum(prim::sub(x, shift, segments.offsets()).exp(), segments.offsets(), kNoFill).log() +
          shift,
      dtype);
}

Results order_statistic(Call& call, const Tensor& rows, const Raggedness& segments, Nan nan) {
  const std::optional<SymInt> k = call.get<SymInt>("k");
  TORCH_CHECK(k.value_or(1) >= 1, "kthvalue: k must be at least 1, but got ", k.value_or(1));
  require_rows(call, segments, k.value_or(1));
  const Ranking ranking(rows, segments, nan);
  // A median is the first NaN, if there is one.
  const Tensor rank = k ? at::full_like(ranking.valid, at::Scalar(*k - 1))
                        : at::where(ranking.valid < ranking.size, ranking.valid,
                                    (ranking.size - 1).div(2, "floor"));
  const Tensor positions = gather_segments(ranking.order, segments, rank);
  return {gather_segments(rows, segments, positions), positions};
}

Results quantile(Call& call, const Tensor& rows, const Raggedness& segments, Nan nan) {
  TORCH_CHECK(rows.scalar_type() == at::kFloat || rows.scalar_type() == at::kDouble, call.name(),
              ": the input must be float32 or float64, but got ", rows.scalar_type());
  const Tensor q =
      call["q"].isTensor()
          ? call.tensor("q")
          : at::full({}, call["q"].toDouble(),
                     rows.options().device(is_opaque(rows) ? rows.device() : at::kCPU));
  require((q >= 0).logical_and(q <= 1), c10::str(call.name(), ": q must be from 0 to 1"));
  require_rows(call, segments);
  const Ranking ranking(rows, segments, nan);
  const Tensor exact = at::where(ranking.valid < ranking.size, ranking.size - 1,
                                 q * cast(ranking.size - 1, rows.scalar_type()));
  const auto at_rank = [&](const Tensor& rank) {
    return gather_segments(
        rows, segments,
        gather_segments(ranking.order, segments,
                        cast(rank.detach(), at::kLong).minimum(ranking.size - 1)));
  };
  const std::string_view how = call["interpolation"].toStringView();
  if (how == "linear" || how == "midpoint") {
    return at::lerp(at_rank(exact.floor()), at_rank(exact.ceil()),
                    how == "linear" ? exact - exact.detach().floor() : at::full_like(exact, 0.5));
  }
  TORCH_CHECK(how == "lower" || how == "higher" || how == "nearest", call.name(),
              ": the interpolation must be linear, lower, higher, midpoint or nearest, but got ",
              how);
  return at_rank(how == "lower" ? exact.floor() : how == "higher" ? exact.ceil() : exact.round());
}

Results loop(Call& call, const Tensor& rows, const Raggedness& segments) {
  call[0] = wrap({rows, {segments.shared_from_this()}});
  call["dim"] = call["dim"].isList() ? IValue(std::vector<int64_t>{1}) : IValue(1);
  call["keepdim"] = false;
  return per_sequence(call, {});
}

} // namespace reducers
} // namespace jagged
