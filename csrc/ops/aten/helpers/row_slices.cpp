#include "ops/aten/helpers/row_slices.h"

#include "core/layout/host_vector.h"
#include "core/layout/required_ops.h"

#include <torch/csrc/autograd/graph_task.h>

namespace jagged {
namespace {

namespace autograd = torch::autograd;
using autograd::variable_list;

// It has one input for each slice, and gains more until backward first runs.
struct RowSlicesBackward final : autograd::Node {
  // The place of the sliced tensor in the graph. This node's next edge keeps that alive.
  const autograd::Node* source = nullptr;
  uint32_t source_input = 0;
  RaggednessPtr raggedness;
  int64_t dim = 0, row_count = 0;
  std::vector<int64_t> starts;
  std::atomic<bool> has_run = false;

  std::string name() const override { return "JaggedRowSlicesBackward"; }
  variable_list apply(variable_list&& grads) override {
    has_run = true;
    std::vector<Tensor> pieces;
    std::vector<int64_t> firsts, offsets{0};
    bool ordered = true;
    for (size_t i = 0; i < grads.size(); ++i) {
      if (grads[i].defined()) {
        ordered = ordered && (pieces.empty() || starts[i] >= firsts.back() + pieces.back().size(0));
        offsets.push_back(offsets.back() + pieces.emplace_back(move_dim(grads[i], dim, 0)).size(0));
        firsts.push_back(starts[i]);
      }
    }
    if (pieces.empty()) {
      return {Tensor()};
    }
    const auto vector = [&](at::IntArrayRef numbers) {
      return upload(host_vector(numbers), pieces[0].device());
    };
    const Tensor rows = pieces.size() == 1 ? pieces[0] : at::cat(pieces);
    return {move_dim(prim::put_ranges(rows, vector(firsts), vector(offsets), row_count, 0, ordered),
                     0, dim)};
  }
};

// Autograd expects a view to be the only result of its node, and runs hooks by that node.
struct RowSliceBackward final : autograd::Node {
  std::string name() const override { return "JaggedRowSliceBackward"; }
  variable_list apply(variable_list&& grads) override { return std::move(grads); }
};

using NodePtr = decltype(make_node<RowSlicesBackward>());

// The node for more slices of x. Each thread remembers a few, as for a loop over x[i] and y[i].
NodePtr node_for(const Tensor& x) {
  constexpr size_t kRemembered = 16;
  thread_local std::vector<decltype(weak_handle(NodePtr()))> recent;
  const autograd::Edge edge = autograd::impl::gradient_edge(x);
  const Structure& structure = structure_of(x);
  const int64_t row_count = impl_of(x).values().size(structure.dim - 1);
  const auto most = static_cast<size_t>(structure.raggedness->batch().expect_int());
  for (const auto& weak : recent) {
    if (NodePtr node = weak.lock();
        node && node->source == edge.function.get() && node->source_input == edge.input_nr &&
        node->raggedness == structure.raggedness && node->dim == structure.dim - 1 &&
        !node->has_run && node->starts.size() < most) {
      return node;
    }
  }
  NodePtr node = make_node<RowSlicesBackward>();
  node->source = edge.function.get();
  node->source_input = edge.input_nr;
  node->raggedness = structure.raggedness;
  node->dim = structure.dim - 1;
  node->row_count = row_count;
  node->set_next_edges(autograd::collect_next_edges(unwrap_view(x).values));
  recent.insert(recent.begin(), weak_handle(node));
  if (recent.size() > kRemembered) {
    recent.pop_back();
  }
  return node;
}

} // namespace

Tensor slice_rows(const Tensor& x, Tensor (*values_of)(const Tensor&), const SymInt& start,
                  const SymInt& count) {
  const ReplayViews replay;
  const auto slice = [&] {
    return values_of(x).narrow_symint(structure_of(x).dim - 1, start, count);
  };
  // A backward pass that is under way has already counted the inputs of its nodes.
  if (!records_gradient(x) || is_opaque(impl_of(x).values()) || is_in_transform() ||
      is_wrapper(impl_of(x).values()) || x._fw_grad(0).defined() ||
      autograd::get_current_graph_task_id() != -1) {
    return slice();
  }
  Tensor rows;
  {
    const at::AutoDispatchBelowAutograd unrecorded;
    rows = slice();
  }
  const NodePtr node = node_for(x);
  node->starts.push_back(start.expect_int());
  const auto own = make_node<RowSliceBackward>();
  own->add_next_edge({node, node->add_input_metadata(rows)});
  autograd::set_history(rows, own);
  return rows;
}

} // namespace jagged
