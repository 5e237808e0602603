#include "ops/jagged/routes.h"

#include <algorithm>
#include <cmath>

namespace jagged {
namespace {

constexpr int64_t kInt32 = std::numeric_limits<int32_t>::max();
constexpr int64_t kGridSide = 65535;

bool is_half(c10::ScalarType dtype) {
  return dtype == c10::kHalf || dtype == c10::kBFloat16;
}

bool is_16_bytes(int64_t size, c10::ScalarType dtype) {
  return size > 0 && size * c10::elementSize(dtype) % 16 == 0;
}

// Both kernels take int32 offsets, have a side of their grid for the batch and one for the heads,
// read 16 bytes at a time, and take no mask with variable lengths. Both scale their running
// maximum, so the scale must be positive.
bool either_fits(const AttentionFacts& call) {
  const auto side_fits = [&](const AttentionSide& side) {
    return side.rows > 0 && side.heads > 0 && side.heads <= kGridSide &&
           side.rows <= kInt32 / side.heads / std::max(call.head_size, call.value_size);
  };
  return is_16_bytes(call.head_size, call.dtype) && is_16_bytes(call.value_size, call.dtype) &&
         call.batch > 0 && call.batch <= kGridSide && side_fits(call.queries) &&
         side_fits(call.keys) && !call.has_mask && call.scale > 0 && std::isfinite(call.scale) &&
         call.capability >= 80 && call.capability <= 121;
}

// Whether a workspace of `each` rows a sequence stays in proportion to the real rows.
bool padding_is_modest(const AttentionFacts& call, int64_t each) {
  constexpr int64_t kFreeElements = int64_t{1} << 26;
  const int64_t rows = call.batch * each;
  return !call.needs_gradient || rows <= 16 * call.queries.rows ||
         rows <= kFreeElements / call.queries.heads / call.head_size;
}

} // namespace

bool flash_attention_fits(const AttentionFacts& call) {
  // Its backward pass for the widest heads needs the shared memory of an A100 or H100.
  const bool roomy = call.capability == 80 || call.capability == 90;
  // Its windows count from the last query and the last key.
  const bool windows_agree = (!call.left && !call.right) || call.align_end || call.same_lengths;
  return either_fits(call) && is_half(call.dtype) && call.head_size == call.value_size &&
         call.head_size <= (roomy || !call.needs_gradient ? 256 : 192) && windows_agree &&
         call.dropout < 1 && padding_is_modest(call, 128);
}

bool efficient_attention_fits(const AttentionFacts& call) {
  // It has causal masks, but no other window that its backward pass honours. Aligned at the end,
  // the first queries could see no key.
  const bool plain_or_causal =
      !call.left && (!call.right || (*call.right == 0 && (!call.align_end || call.same_lengths)));
  // It leaves the results of an empty sequence unwritten. With variable lengths, its dropout does
  // not give each sequence and head random numbers of its own.
  return either_fits(call) && (is_half(call.dtype) || call.dtype == c10::kFloat) &&
         call.queries.heads == call.keys.heads && plain_or_causal && call.queries.shortest > 0 &&
         call.keys.shortest > 0 && call.dropout == 0 &&
         std::max(call.head_size, call.value_size) <= 65536 &&
         padding_is_modest(call, std::max<int64_t>(call.queries.longest, 64));
}

// On other GPUs and dtypes, the op is a loop that reads the offsets on the host.
bool grouped_gemm_fits(const MatmulFacts& call) {
  return (call.capability / 10 == 9 || call.capability / 10 == 10) &&
         call.dtype == c10::kBFloat16 && call.batch > 0 && call.batch < 1024 && call.rows > 1 &&
         is_16_bytes(call.width, call.dtype) && is_16_bytes(call.other_width, call.dtype) &&
         call.rows <= kInt32 / std::max(call.width, call.other_width);
}

// CUB counts items and segments in 32 bits.
bool sort_fits(int64_t rows, int64_t batch, int64_t width) {
  return std::max(rows, batch) <= kInt32 / width;
}

} // namespace jagged
