// Packed copies of weights, which are never stale.
//
// A copy is kept beside the storage that it came from, with a hash of that storage. The storage is
// marked copy-on-write, and torch takes the mark off before any write. So the hash need only be
// computed again when the mark is gone, or if others can write to the memory behind torch's back.
#pragma once

#include "core/torch.h"
#include "kernels/cpu/linear.h"

namespace jagged {

// The hash of a dense CPU tensor's storage.
uint64_t content_stamp(const Tensor& x);

// A weight of shape (columns, depth), in the layout of kernels/cpu/linear.h.
class PackedWeight {
 public:
  // `type` is float32, bfloat16 or int8.
  static std::shared_ptr<const PackedWeight> of(const Tensor& weight, at::ScalarType type);
  // Frees the copies that were made from this tensor's storage.
  static void forget(const Tensor& weight);

  PackedWeight(const Tensor& weight, at::ScalarType type);
  PackedWeight(const PackedWeight&) = delete;
  PackedWeight& operator=(const PackedWeight&) = delete;
  ~PackedWeight();

  const void* panels() const { return panels_.const_data_ptr(); }
  // A float32 weight that came from bfloat16 is stored as that, which halves a product's reading.
  bool is_halved() const { return panels_.scalar_type() == at::kBFloat16; }
  const float* scales() const;
  // See ExactWeights. Each is copied from `weight` when it is first asked for.
  const float* exact_weights(const Tensor& weight, int64_t input) const;

 private:
  Tensor panels_, scales_;
  mutable std::vector<std::atomic<const float*>> exact_;
};

} // namespace jagged
