// What ties a copy that stands for a view to its original. Only write.cpp and following.cpp use it.
#pragma once

#include "core/tensor/marks.h"
#include "ops/aten/engine/write.h"

#include <torch/csrc/autograd/graph_task.h>

namespace jagged {

// How a copy was made from its source, which is the root or another copy. A path holds no copy's
// memory, so a loop such as x = x[:, 1:] keeps only the root and the latest slice.
struct Path {
  Selector select;
  Putter put;
  std::weak_ptr<Origin> source; // if that is a copy
  std::shared_ptr<Path> before; // how that copy was made

  Path(Selector selector, const OriginPtr& copy, std::shared_ptr<Path> earlier)
      : select(std::move(selector)), source(copy), before(std::move(earlier)) {}
  Path(const Path&) = delete;
  Path& operator=(const Path&) = delete;
  ~Path() {
    while (before.use_count() == 1) { // a recursion would overflow the stack on a long path
      before = std::exchange(before->before, nullptr);
    }
  }
};

// torch counts no write through NumPy, through `data`, by a fused optimiser or in inference mode.
// But each of them needs the memory. So this counts how often a jagged tensor has given its
// memory out. If anything else holds that memory, there is no telling.
constexpr int64_t kOpenToOthers = -1;
int64_t uses_of(const Tensor& x);

// Shared by a copy and all its views.
struct Origin {
  Origin() = default;
  Origin(const Tensor& copy, std::shared_ptr<Path> made_by);

  const char* read_only_maker = nullptr;
  Jagged contents; // the whole copy, without autograd history; a dense one has no raggedness
  Tensor dense;    // a dense copy with its history. A jagged one holds this origin instead
  bool records_gradients = at::GradMode::is_enabled();
  int backward_pass = torch::autograd::get_current_graph_task_id(); // in which it was made
  std::shared_ptr<Path> path;
  Tensor root;
  std::atomic<int64_t> root_version = 0, root_writes = 0; // when the copy last matched it
  std::atomic<int64_t> root_uses = kOpenToOthers;         // see uses_of()
  // The root's first elements, where they are quicker to compare than the copy's.
  Tensor root_at_first;
  std::atomic<bool> has_changed = false;
  bool is_fixed = false; // It has no selector, and so cannot take a change.
  // For each element of the copy, its number in the root. It is made once the reads of small parts
  // have cost as much as that does.
  Lazy<Tensor> places;
  std::atomic<int64_t> compared_for_parts = 0;
  // Autograd replays views of the copy during a write, which must not take the root's old values.
  std::atomic<bool> is_being_written = false;

  // The whole copy. A write to it gives a new history to all its views.
  Tensor whole() const;
  void matches_root();
  // Whether the copy shares no element with its root, and has a place for each of its own.
  bool has_own_elements() const;
  // Each tensor that the copy was made from and that still exists, with the way from it to the
  // copy.
  void for_each_source(c10::function_ref<void(const Tensor&, const Selector&)> visit) const;

 private:
  using Weak = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;
  Weak variable_{Tensor().getIntrusivePtr()};
  Weak base_{Tensor().getIntrusivePtr()}; // if autograd takes the copy itself for a view
};

// These take dense tensors too, and a Jagged with no raggedness stands for one.
Tensor as_tensor(const Jagged& x);
Tensor values_like(const Tensor& x, const Structure& structure);
// A tensor like x, in which each stored element is its own number. What a Selector takes from it
// tells where each selected element came from.
Tensor element_numbers(const Jagged& x);
// write_into, without a look at the origin.
void write_here(const Tensor& target, c10::function_ref<void(const Jagged&)> body);

// It grows with each of our writes to the tensor's memory, and with those to some other memory. A
// version counter misses writes through `data`.
std::atomic<uint32_t>& write_count(const Tensor& x);

} // namespace jagged
