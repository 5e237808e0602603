#include "core/layout/box.h"

#include "core/layout/required_ops.h"

namespace jagged {
namespace {

Tensor times(const Tensor& a, const Tensor& b) {
  return derived(a, b, [](const Tensor& x, const Tensor& y) { return x * y; });
}

// An empty side counts as 1 for the limit, since the other sides still make lines.
int64_t count_cells(const Sides& sides) {
  c10::SmallVector<std::span<const int64_t>, 3> lengths;
  for (const RaggednessPtr& side : sides) {
    lengths.push_back(numbers(side->facts().lengths));
  }
  double most = 0;
  uint64_t count = 0;
  for (size_t i = 0; i < lengths[0].size(); ++i) {
    double bound = 1;
    uint64_t cells = 1;
    for (const auto& along : lengths) {
      bound *= static_cast<double>(std::max<int64_t>(along[i], 1));
      cells *= along[i];
    }
    most += bound;
    count += cells;
  }
  TORCH_CHECK(most < 0x1p60, sides.size(), " ragged dims of these lengths would hold ", most,
              " elements, which overflows a tensor's size");
  return static_cast<int64_t>(count);
}

} // namespace

Box::Box(Sides sides, std::optional<SymInt> cells)
    : sides_(std::move(sides)), count_(std::move(cells)) {}

BoxPtr Box::of(Sides sides, std::optional<SymInt> cells) {
  for (RaggednessPtr& side : sides) {
    TORCH_CHECK(expect(side->batch().sym_eq(sides[0]->batch())),
                "ragged dims must belong to one batch, but got ", sides[0]->batch(), " and ",
                side->batch(), " sequences");
    side = side->packed();
  }
  if (!cells && sides.size() > 1 && std::ranges::none_of(sides, &Raggedness::opaque)) {
    cells = count_cells(sides);
  }
  return std::make_shared<Box>(std::move(sides), std::move(cells));
}

const RaggednessPtr& Box::cells() const {
  return sides_.size() == 1 ? sides_[0] : cells_.get([&] {
    return Raggedness::from_lengths(times(leading()->cells()->lengths(), sides_.back()->lengths()),
                                    count_);
  });
}

const RaggednessPtr& Box::lines() const {
  return sides_.size() == 1 ? sides_[0] : lines_.get(sides_[0]->offsets(), [&] {
    return Raggedness::from_lengths(leading()->cells()->spread(sides_.back()->lengths()),
                                    cells()->row_count());
  });
}

const BoxPtr& Box::leading() const {
  return leading_.get([&] { return of({sides_.begin(), sides_.end() - 1}); });
}

const BoxPtr& Box::rows() const {
  return rows_.get(sides_[0]->offsets(), [&] {
    const auto count = sides_.size() == 2 ? std::optional(cells()->row_count()) : std::nullopt;
    Sides rest(sides_.begin() + 1, sides_.end());
    for (RaggednessPtr& side : rest) {
      side = side->for_each_row_of(sides_[0], count);
    }
    return of(std::move(rest), cells()->row_count());
  });
}

BoxPtr Box::in_order(at::IntArrayRef order) const {
  const auto make = [&] {
    Sides sides;
    std::ranges::transform(order, std::back_inserter(sides), [&](int64_t i) { return sides_[i]; });
    return of(std::move(sides), cells()->row_count());
  };
  return std::ranges::is_sorted(order) ? shared_from_this()
         : order.size() == 2           ? transposed_.get(sides_[0]->offsets(), make)
                                       : make();
}

const Box& Box::first_sides(size_t count) const {
  return count == sides_.size() ? *this : leading()->first_sides(count);
}

Tensor Box::on_each_line(const Tensor& rows) const {
  return prim::take_ranges(rows, leading()->cells()->spread(sides_.back()->starts()),
                           lines()->offsets(), cells()->row_count(), false);
}

Tensor Box::spread(const Tensor& given, size_t side) const {
  if (side + 1 == sides_.size()) {
    return lines()->spread(given);
  }
  if (sides_.size() == 2) {
    return on_each_line(given);
  }
  // The sides after this one make a block, which every step along it repeats.
  const Tensor block = strides()[side];
  const Box& steps = first_sides(side + 1);
  const Tensor sources = offsets_of(side == 0 ? block : steps.leading()->cells()->spread(block));
  return prim::take_ranges(given, steps.lines()->spread(starts_of(sources)),
                           offsets_of(steps.cells()->spread(block)), cells()->row_count(), false);
}

std::vector<Tensor> Box::strides() const {
  std::vector<Tensor> all(sides_.size(), at::ones_like(sides_[0]->lengths()));
  for (size_t i = all.size() - 1; i > 0; --i) {
    all[i - 1] = all[i] * sides_[i]->lengths();
  }
  return all;
}

Tensor Box::places(const Tensor& starts, at::TensorList strides) const {
  const Raggedness& last = *sides_.back();
  const Tensor steps = last.positions() * last.spread(strides.back());
  if (sides_.size() == 1) {
    return last.spread(starts) + steps;
  }
  return lines()->spread(leading()->places(starts, strides.slice(0, strides.size() - 1))) +
         on_each_line(steps);
}

} // namespace jagged
