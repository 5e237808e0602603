#include "kernels/cpu/parallel.h"

#include "kernels/cpu/team.h"

#include <ATen/Parallel.h>

namespace jagged::kernels::cpu {

int64_t thread_count() {
  return at::in_parallel_region() ? std::max<int64_t>(team_size(), 1) : at::get_num_threads();
}

void parallel_for(int64_t count, int64_t grain, RangeBody body) {
  grain = std::max<int64_t>(grain, 1);
  team_size() > 0 ? share_with_team(count, grain, body) : at::parallel_for(0, count, grain, body);
}

SharedRange::SharedRange(int64_t count, int64_t grain)
    : parts_(std::clamp<int64_t>(count / std::max<int64_t>(grain, 1), 1, thread_count())) {
  const int64_t threads = std::ssize(parts_);
  for (int64_t i = 0; i < threads; ++i) {
    parts_[i].next = count * i / threads;
    parts_[i].end = count * (i + 1) / threads;
  }
}

void SharedRange::run(c10::function_ref<void(int64_t thread)> worker) {
  parallel_for(std::ssize(parts_), 1, [&](int64_t thread, int64_t) { worker(thread); });
}

void TaskQueue::add(int64_t cost) {
  // Cheap neighbours travel together: that keeps the counter uncontended and the reads in order.
  constexpr int64_t kBatchCost = int64_t{1} << 20;
  constexpr int64_t kTaskCost = 2048;
  if (batches_.empty() || batches_.back().cost >= kBatchCost) {
    const int64_t task = batches_.empty() ? 0 : batches_.back().end;
    batches_.push_back({task, task, 0});
  }
  batches_.back().end += 1;
  batches_.back().cost += cost + kTaskCost;
}

void TaskQueue::run(c10::function_ref<void()> worker) {
  const int64_t threads = std::min(thread_count(), static_cast<int64_t>(batches_.size()));
  if (threads > 1) {
    // Large batches keep the heads of a sequence, which share cache lines, on one thread.
    int64_t total = 0;
    for (const Batch& batch : batches_) {
      total += batch.cost;
    }
    std::vector<Batch> merged;
    for (const Batch& batch : batches_) {
      if (merged.empty() || merged.back().cost + batch.cost > total / (16 * threads)) {
        merged.push_back(batch);
      } else {
        merged.back().end = batch.end;
        merged.back().cost += batch.cost;
      }
    }
    batches_ = std::move(merged);
    std::ranges::stable_sort(batches_, std::greater{}, &Batch::cost);
  }
  parallel_for(threads, 1, [&](int64_t, int64_t) { worker(); });
}

} // namespace jagged::kernels::cpu
