// unique and unique_consecutive along the ragged dim, for each sequence alone.
#include "ops/aten/helpers/along.h"

namespace jagged {
namespace {

using Found = std::tuple<Tensor, Tensor, Tensor>; // the distinct items, the inverse, the counts

template <bool kConsecutive>
Found distinct(const Tensor& rows) {
  if (rows.dim() > 1) {
    return kConsecutive ? at::unique_dim_consecutive(rows, 0, true, true)
                        : at::unique_dim(rows, 0, true, true, true);
  }
  return kConsecutive ? at::unique_consecutive(rows, true, true)
                      : at::_unique2(rows, true, true, true);
}

// The rows of the whole batch are numbered first. A row's key then joins its sequence and number.
template <bool kConsecutive>
Results along_ragged(Call& call, const Tensor& x, int64_t dim) {
  TORCH_CHECK_NOT_IMPLEMENTED(!structure_of(x).box, call.name(),
                              ": not supported with several ragged dims");
  const Along along(x.detach(), dim);
  const Raggedness& own = along.segments();
  const auto [all, numbers, unused] = distinct<kConsecutive>(along.rows());
  const at::Scalar count(all.sym_size(0) + 1);
  const Tensor firsts = iota(own.batch() + 1, x.device()) * count;
  const auto [keys, inverse, counts] =
      distinct<kConsecutive>(own.spread(starts_of(firsts)) + numbers);
  // Keys ascend from one sequence to the next.
  const RaggednessPtr kept =
      Raggedness::from_offsets(at::searchsorted(keys, firsts), keys.sym_size(0));
  Results results(along.resized(kept).wrap(all.index_select(0, keys.remainder(count))),
                  wrap({inverse - own.spread(kept->starts()), {along.lengths()}}));
  results.emplace_back(wrap({counts, {kept}}));
  return results;
}

template <bool kConsecutive>
Results unique(Call& call) {
  if (call["dim"].isNone()) {
    refuse_dim(call, "batch dim");
  }
  return by_dim<along_ragged<kConsecutive>, nullptr, nullptr>(call);
}

// The results differ in their number of dims, so the engine cannot move a batch dim back for them.
const RuleTable kRules("Softmax, scans and sorts",
                       {
                           {"unique_dim", unique<false>, "-D-", kAcrossBatch},
                           {"unique_consecutive unique_dim_consecutive", unique<true>, "-D-",
                            kAcrossBatch},
                       });

} // namespace
} // namespace jagged
