#include "ops/aten/scope/aliases.h"

#include "ops/aten/engine/write.h"

#include <ATen/EmptyTensor.h>

namespace jagged {
namespace {

void require_one_way(bool is_only_way) {
  TORCH_CHECK(is_only_way,
              "batched: the code uses an argument that shares memory with another tensor, and "
              "writes to one of the two. The other would miss the write, because the batch has "
              "split or runs as a loop. Pass a clone of that argument");
}

} // namespace

Aliases::Span Aliases::span_of(const Tensor& x) {
  const Tensor stored = stored_elements(x);
  const Tensor& plain = innermost(stored);
  if (plain.is_nested() || is_opaque(plain)) {
    return {};
  }
  const auto offset = static_cast<size_t>(plain.storage_offset());
  return {offset * plain.itemsize(), at::detail::computeStorageNbytes(
                                         plain.sizes(), plain.strides(), plain.itemsize(), offset)};
}

size_t Aliases::number_of(const Tensor& argument) {
  const auto [entry, is_new] =
      numbers_.try_emplace(argument.unsafeGetTensorImpl(), arguments_.size());
  if (is_new) {
    const Tensor memory = behind(argument);
    arguments_.push_back({argument, storage_of(memory), span_of(memory)});
    numbers_on_storage_[storage_of(memory)].push_back(entry->second);
  }
  return entry->second;
}

void Aliases::write_to_copy(size_t number) {
  Argument& argument = arguments_[number];
  require_one_way(!argument.is_used_directly);
  if (!argument.is_written) {
    for (const size_t other : numbers_on_storage_[argument.storage]) {
      require_one_way(other == number || !arguments_[other].span.overlaps(argument.span));
    }
  }
  argument.is_written = true;
}

void Aliases::use_directly(const Tensor& x, bool writes) {
  const auto found = numbers_on_storage_.find(storage_of(x));
  if (found == numbers_on_storage_.end()) {
    return;
  }
  const Span span = span_of(x);
  for (const size_t number : found->second) {
    if (Argument& argument = arguments_[number]; argument.span.overlaps(span)) {
      require_one_way(!writes && !argument.is_written);
      argument.is_used_directly = true;
    }
  }
}

} // namespace jagged
