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

// How far into its storage a dense tensor reaches. It is 0 if it has no elements there.
size_t extent_of(const Tensor& x) {
  if (!storage_beneath(x) || x.is_nested() || is_opaque(x) || x._is_zerotensor()) {
    return 0;
  }
  const size_t extent =
      at::detail::computeStorageNbytes(x.sizes(), x.strides(), x.itemsize(), x.storage_offset());
  return extent <= x.storage().nbytes() ? extent : 0;
}

// Those of the real elements. It is undefined if they are out of reach.
Tensor bytes_of(const Tensor& x) {
  if (is_in_transform() || x.is_quantized() || extent_of(innermost(stored_elements(x))) == 0) {
    return {};
  }
  const at::NoGradGuard no_grad;
  const Tensor packed =
      (is_jagged(x) ? unwrap(x).values : x).resolve_conj().resolve_neg().contiguous();
  return packed.as_strided({packed.numel()}, {1}).view(at::kByte);
}

} // namespace

FirstBytes::FirstBytes(const Tensor& x) {
  if (const Tensor bytes = bytes_of(x); bytes.defined()) {
    tensor_ = x.variable_data();
    bytes_ = bytes.clone();
  }
}

bool FirstBytes::have_changed() const {
  const Tensor now = tensor_.defined() ? bytes_of(tensor_) : Tensor();
  return now.defined() && !now.equal(bytes_);
}

Aliases::Span Aliases::span_of(const Tensor& x) {
  const Tensor stored = stored_elements(x);
  const Tensor& plain = innermost(stored);
  const size_t extent = extent_of(plain);
  if (extent == 0) {
    return {};
  }
  const auto start = reinterpret_cast<uintptr_t>(plain.storage().data());
  return {start + (plain.storage_offset() * plain.itemsize()), start + extent};
}

size_t Aliases::number_of(const Tensor& argument) {
  const auto [entry, is_new] =
      numbers_.try_emplace(argument.unsafeGetTensorImpl(), arguments_.size());
  if (is_new) {
    const Tensor memory = behind(argument);
    arguments_.push_back({argument, span_of(memory), FirstBytes(memory)});
  }
  return entry->second;
}

void Aliases::write_to_copy(size_t number) {
  Argument& argument = arguments_[number];
  require_one_way(!argument.is_used_directly);
  if (!argument.is_written) {
    for (const Argument& other : arguments_) {
      require_one_way(&other == &argument || !other.span.overlaps(argument.span));
    }
  }
  argument.is_written = true;
}

void Aliases::use_directly(const Tensor& x, bool writes) {
  const Span span = span_of(x);
  for (Argument& argument : arguments_) {
    if (argument.span.overlaps(span)) {
      require_one_way(!writes && !argument.is_written);
      argument.is_used_directly = true;
    }
  }
}

std::vector<Tensor> Aliases::finish() const {
  std::vector<Tensor> written;
  for (const Argument& argument : arguments_) {
    require_one_way(!argument.bytes.have_changed());
    if (argument.is_written) {
      written.push_back(argument.given);
    }
  }
  return written;
}

} // namespace jagged
