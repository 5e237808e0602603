#include "ops/jagged/chosen.h"

#include "kernels/cpu/parallel.h"
#include "ops/jagged/define.h"
#include "ops/jagged/reduce.h"
#include "ops/jagged/sequences.h"

#include <numeric>

namespace jagged {
namespace {

using Chosen = std::tuple<Tensor, Tensor>;

constinit const prim::Primitive<Chosen(prim::In mask, prim::In offsets)> kChosen{"_chosen"};

Chosen with_aten(const Tensor& mask, const Tensor& offsets) {
  return {mask.nonzero().select(1, 0), offsets_of(prim::sum(mask, offsets, std::nullopt))};
}

// Runs of a fixed length let the compiler use vectors.
int64_t count_chosen(std::span<const uint8_t> mask) {
  constexpr size_t kRun = 128;
  int64_t count = 0;
  for (; mask.size() >= kRun; mask = mask.subspan(kRun)) {
    uint8_t in_run = 0;
    for (size_t i = 0; i < kRun; ++i) {
      in_run += mask[i] != 0 ? 1 : 0;
    }
    count += in_run;
  }
  return count + std::ssize(mask) - std::ranges::count(mask, 0);
}

// A random mask makes a branch on each element miss half the time, so these loops have none.
Chosen on_cpu(std::span<const uint8_t> mask, std::span<const int64_t> offsets) {
  constexpr int64_t kBlock = 4096;
  const int64_t blocks = std::ssize(mask) / kBlock + 1;
  const auto part = [&](int64_t b) {
    return mask.subspan(b * kBlock, std::min(kBlock, std::ssize(mask) - b * kBlock));
  };
  std::vector<int64_t> before(blocks + 1);
  kernels::cpu::parallel_for(blocks, 16, [&](int64_t begin, int64_t end) {
    for (int64_t b = begin; b < end; ++b) {
      before[b + 1] = count_chosen(part(b));
    }
  });
  std::partial_sum(before.begin(), before.end(), before.begin());
  const Tensor rows = at::empty({before.back()}, at::kLong);
  const Tensor kept = at::empty({std::ssize(offsets)}, at::kLong);
  int64_t *const all_rows = rows.data_ptr<int64_t>(), *const all_kept = kept.data_ptr<int64_t>();
  kernels::cpu::parallel_for(blocks, 4, [&](int64_t begin, int64_t end) {
    std::array<uint16_t, kBlock + 1> found{}, ranks{};
    auto bound = std::ranges::lower_bound(offsets, begin * kBlock);
    for (int64_t b = begin; b < end; ++b) {
      const auto own = part(b);
      // In a sparse block that no sequence begins in, most runs of eight can be skipped.
      const bool skips = before[b + 1] - before[b] < kBlock / 64 &&
                         (bound == offsets.end() || *bound >= (b + 1) * kBlock);
      size_t count = 0;
      for (size_t run = 0; run < own.size(); run += 8) {
        const size_t stop = std::min(run + 8, own.size());
        uint64_t bytes = 1;
        if (skips && stop == run + 8) {
          std::memcpy(&bytes, &own[run], 8);
        }
        for (size_t i = run; bytes != 0 && i < stop; ++i) {
          ranks[i] = count;
          found[count] = i;
          count += own[i] != 0 ? 1 : 0;
        }
      }
      ranks[own.size()] = count;
      std::transform(found.begin(), found.begin() + (before[b + 1] - before[b]),
                     all_rows + before[b], [&](uint16_t i) { return b * kBlock + i; });
      for (; bound != offsets.end() && *bound < (b + 1) * kBlock; ++bound) {
        all_kept[bound - offsets.begin()] = before[b] + ranks[*bound - b * kBlock];
      }
    }
  });
  return {rows, kept};
}

Chosen chosen(const Backend& backend, const Tensor& mask, const Tensor& offsets) {
  constexpr const char* kOp = "jagged::_chosen";
  const Sequences sequences(backend, kOp, offsets, mask);
  TORCH_CHECK(mask.dim() == 1 && mask.scalar_type() == at::kBool, kOp,
              ": expected a vector of bools, but got ", mask.scalar_type(), " of shape ",
              mask.sym_sizes());
  if (!mask.is_cpu()) {
    return with_aten(mask, offsets);
  }
  const Tensor bytes = mask.contiguous();
  return on_cpu(
      {static_cast<const uint8_t*>(bytes.const_data_ptr()), static_cast<size_t>(bytes.numel())},
      sequences.host());
}

} // namespace

// A tracer knows how to give nonzero's result a size.
Chosen chosen_rows(const Tensor& mask, const Tensor& offsets) {
  return is_opaque(mask) ? with_aten(mask, offsets) : kChosen(mask, offsets);
}

std::vector<Definition> chosen_primitives() {
  return {define(kChosen, "(Tensor mask, Tensor offsets) -> (Tensor, Tensor)", chosen, {},
                 Trait::MayWait)};
}

} // namespace jagged
