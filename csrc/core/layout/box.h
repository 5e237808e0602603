#pragma once

#include "core/layout/raggedness.h"

namespace jagged {

class Box;
using BoxPtr = std::shared_ptr<const Box>;
using Sides = c10::SmallVector<RaggednessPtr, 3>;

// Each sequence has its own length along every side. Its cells are stored as a dense tensor's are,
// with the last side innermost. Tensors of cells have those in dim 0.
class Box : public std::enable_shared_from_this<Box> {
 public:
  static BoxPtr of(Sides sides, std::optional<SymInt> cells = std::nullopt);

  Box(Sides sides, std::optional<SymInt> cells);

  const Sides& sides() const { return sides_; }
  const RaggednessPtr& side(size_t i) const { return sides_[i]; }
  // The cells, divided into sequences, or into lines along the last side.
  const RaggednessPtr& cells() const;
  const RaggednessPtr& lines() const;

  // These three need two sides or more. leading() lacks the last side, and so has a cell for each
  // line. rows() lacks the first, and has a sequence for each of that side's rows.
  const BoxPtr& leading() const;
  const BoxPtr& rows() const;
  BoxPtr in_order(at::IntArrayRef sides) const;

  // Repeats the cells of the box that lacks this side, along it.
  Tensor spread(const Tensor& cells, size_t side) const;
  // For each side, how many cells a step along it passes in each sequence.
  std::vector<Tensor> strides() const;
  // For each cell, its sequence's start plus the cell's coordinates times that sequence's strides.
  Tensor places(const Tensor& starts, at::TensorList strides) const;

 private:
  const Box& first_sides(size_t count) const;
  Tensor on_each_line(const Tensor& rows_of_last_side) const;

  Sides sides_;
  std::optional<SymInt> count_;
  Lazy<RaggednessPtr> cells_;
  Lazy<BoxPtr> leading_;
  PerStream<RaggednessPtr> lines_;
  PerStream<BoxPtr> rows_, transposed_;
};

} // namespace jagged
