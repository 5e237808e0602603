#pragma once

#include "ops/aten/engine/rule.h"

namespace jagged {

// Brings jagged and dense operands to one structure, as values that a dense op can broadcast.
class Broadcast {
 public:
  // Broadcasts to the structure that the operands make together. At least one is jagged.
  Broadcast(std::string_view op, at::TensorList operands);
  // Broadcasts to the given structure, which must have no holes.
  Broadcast(std::string_view op, Structure structure, int64_t rank)
      : op_(op), structure_(std::move(structure)), rank_(rank) {}

  const Structure& structure() const { return structure_; }
  int64_t rank() const { return rank_; }

  Tensor values(const Tensor& operand) const;
  Tensor wrap(Tensor values) const { return jagged::wrap({std::move(values), structure_}); }

  // Whether a dense operand has one row for each sequence, which applies to all that sequence's
  // rows.
  bool is_per_sequence(const Tensor& dense) const;
  // Such an operand as (batch, ...), laid out as Jagged::rows() is.
  Tensor per_sequence(const Tensor& dense) const;

 private:
  // Takes the other's new ragged dims, and its lengths where there has so far been a single row.
  void grow_to(const Structure& other);
  Tensor along_missing_sides(const Jagged& x) const;
  Tensor dense_values(const Tensor& dense) const;
  Tensor jagged_values(const Jagged& x) const;
  Tensor spread(const Tensor& per_sequence) const;

  std::string_view op_;
  Structure structure_;
  int64_t rank_ = 0;
};

// make_ragged() turns a regular dim of a dense or jagged tensor into a ragged one whose lengths are
// all equal. A dense tensor's first dim must be 1 or `batch`. make_regular() is the reverse.
Jagged make_ragged(std::string_view op, const Tensor& tensor, int64_t dim, const SymInt& batch);
Tensor make_regular(const Jagged& x, int64_t dim, const SymInt& length);

// Each element's index along `dim`, with size 1 in the other dims.
Tensor coordinates(const Tensor& x, int64_t dim);

} // namespace jagged
