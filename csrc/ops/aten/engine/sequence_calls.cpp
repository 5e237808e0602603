#include "ops/aten/engine/sequence_calls.h"

#include "ops/aten/engine/align.h"

namespace jagged {
namespace {

// unsqueeze, with a stride by which dense ops still see that the channels are innermost.
Tensor with_batch_dim(const Tensor& piece, int64_t dim) {
  return dim == 0 && piece.dim() > 2 && piece.stride(0) == 1
             ? piece.movedim(0, -1).unsqueeze(0).movedim(-1, 1)
             : piece.unsqueeze(dim);
}

} // namespace

Dims SequenceCalls::Operand::ragged_dims() const {
  if (!is_jagged(given) || position.is_uniform()) {
    return {};
  }
  Dims dims = structure_of(given).ragged_dims();
  std::ranges::for_each(dims, [](int64_t& d) { --d; });
  return dims;
}

SequenceCalls::SequenceCalls(Call call, std::optional<int64_t> batch_size)
    : call_(std::move(call)), batch_(batch_size.value_or(-1)) {
  const auto count = [&](int64_t batch) {
    TORCH_CHECK(batch_ < 0 || batch == batch_, call_.name(),
                ": jagged operands must have one batch size, but got ", batch_, " and ", batch);
    batch_ = batch;
  };
  for (size_t i = 0; const c10::Argument& argument : call_.schema().arguments()) {
    visit_tensors(call_.arguments()[i++], [&](const Tensor& tensor) {
      Operand& operand = operands_.emplace_back(Operand{tensor, argument.name()});
      if (is_jagged(tensor)) {
        TORCH_CHECK_NOT_IMPLEMENTED(!structure_of(tensor).raggedness->opaque(), call_.name(),
                                    " runs on each sequence, and so needs the lengths, which are "
                                    "unknown while tracing or on the meta device");
        operand.pieces = batch_first(tensor).unbind(0);
        operand.position = position_of(tensor);
        count(std::ssize(operand.pieces));
      }
    });
  }
  call_.map_ragged_sizes([&](const SymInt& size) {
    count(ragged_sizes_.emplace_back(on_host(values_of(size))).numel());
    return size;
  });
  TORCH_CHECK_NOT_IMPLEMENTED(batch_ > 0, call_.name(), ": not supported on an empty batch");
}

void SequenceCalls::divide(size_t index, std::optional<int64_t> dim) {
  Operand& operand = operands_[index];
  operand.pieces = dim ? operand.given.unbind(*dim) : std::vector<Tensor>();
  operand.position = BatchPosition::at(dim.value_or(0));
}

void SequenceCalls::drop_batch_dims() {
  for (Operand& operand : operands_) {
    if (is_jagged(operand.given) && !operand.position.is_hidden()) {
      operand.position = BatchPosition::hidden();
    }
  }
}

std::vector<int64_t> SequenceCalls::sizes_of(int64_t sequence) const {
  std::vector<int64_t> sizes;
  for (const Operand& operand : operands_) {
    if (is_jagged(operand.given)) {
      std::ranges::copy(operand.pieces[sequence].sizes(), std::back_inserter(sizes));
    }
  }
  for (const Tensor& values : ragged_sizes_) {
    sizes.push_back(numbers(values)[sequence]);
  }
  return sizes;
}

size_t SequenceCalls::most_ragged_dims() const {
  size_t most = 0;
  for (const Operand& operand : operands_) {
    most = std::max(most, operand.ragged_dims().size());
  }
  return most;
}

bool SequenceCalls::follows_lengths(const std::vector<Tensor>& results, int64_t dim) const {
  return std::ranges::any_of(operands_, [&](const Operand& operand) {
    return std::ranges::any_of(operand.ragged_dims(), [&](int64_t ragged) {
      return std::ranges::equal(results, operand.pieces, [&](const Tensor& a, const Tensor& b) {
        return a.size(dim) == b.size(ragged);
      });
    });
  });
}

Results SequenceCalls::run(at::IntArrayRef sequences, const Edit& edit) const {
  Call dense = call_;
  dense.map_tensors([&, next = operands_.begin()](const Tensor& given) mutable {
    const Operand& operand = *next++;
    if (operand.pieces.empty()) {
      return edit.shared ? edit.shared(given) : given;
    }
    const auto piece = [&](size_t place) {
      const Tensor& own = operand.pieces[sequences[place]];
      return edit.piece ? edit.piece(operand, own, place) : own;
    };
    if (operand.position.is_hidden()) {
      return piece(0);
    }
    std::vector<Tensor> pieces;
    for (size_t place = 0; place < sequences.size(); ++place) {
      pieces.push_back(with_batch_dim(piece(place), operand.position.dim()));
    }
    return pieces.size() == 1 ? pieces[0] : at::cat(pieces, operand.position.dim());
  });
  dense.map_ragged_sizes([&, next = ragged_sizes_.begin()](const SymInt&) mutable {
    const int64_t size = numbers(*next++)[sequences[0]];
    return SymInt(edit.ragged_size ? edit.ragged_size(size) : size);
  });
  if (edit.call) {
    edit.call(dense);
  }
  try {
    return dense.finish();
  } catch (c10::Error& error) {
    TORCH_RETHROW(error, "in sequence ", sequences[0]);
  }
}

std::vector<Tensor> tensors_in(const Results& results) {
  std::vector<Tensor> tensors;
  for (const IValue& result : results) {
    visit_tensors(result, [&](const Tensor& tensor) { tensors.push_back(tensor); });
  }
  return tensors;
}

} // namespace jagged
