// A call on jagged tensors, taken apart into dense calls on its sequences.
#pragma once

#include "ops/aten/engine/call.h"

namespace jagged {

class SequenceCalls {
 public:
  // One tensor among the arguments.
  struct Operand {
    Tensor given;
    std::string_view argument;
    // Each sequence's part of it, without the batch dim. Empty if all share the whole tensor.
    std::vector<Tensor> pieces;
    BatchPosition position;

    // The dims of the pieces that are ragged.
    Dims ragged_dims() const;
  };

  // The batch size is needed only if nothing in the call is jagged or ragged.
  explicit SequenceCalls(Call call, std::optional<int64_t> batch_size = std::nullopt);

  int64_t batch() const { return batch_; }
  const std::vector<Operand>& operands() const { return operands_; }
  // Sequence i gets slice i along `dim` of this dense operand or, with no dim, all of it.
  void divide(size_t operand, std::optional<int64_t> dim);
  // Each sequence of a jagged operand goes to the op as it is, not as a batch of one.
  void drop_batch_dims();

  // Sequences for which these sizes are equal can share one dense call.
  std::vector<int64_t> sizes_of(int64_t sequence) const;

  // The most ragged dims that any operand has.
  size_t most_ragged_dims() const;
  // Whether these results are as long in this dim as some operand is in a ragged one.
  bool follows_lengths(const std::vector<Tensor>& results, int64_t dim) const;

  // A change to what the op is given. `place` is a sequence's index within the dense call.
  struct Edit {
    std::function<Tensor(const Operand&, const Tensor& piece, size_t place)> piece;
    std::function<Tensor(const Tensor&)> shared;
    std::function<int64_t(int64_t)> ragged_size;
    std::function<void(Call&)> call; // last, on the dense call
  };
  // The op on a dense batch of these sequences.
  Results run(at::IntArrayRef sequences, const Edit& edit = {}) const;

 private:
  Call call_;
  int64_t batch_ = -1;
  std::vector<Operand> operands_;
  std::vector<Tensor> ragged_sizes_; // the values of those among the arguments
};

// The defined tensors among an op's results, those in lists too.
std::vector<Tensor> tensors_in(const Results& results);

} // namespace jagged
