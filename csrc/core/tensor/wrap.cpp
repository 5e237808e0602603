#include "core/tensor/wrap.h"

#include "core/layout/required_ops.h"

#include <c10/core/StreamGuard.h>
#include <torch/csrc/autograd/VariableTypeUtils.h>
#include <torch/csrc/autograd/graph_task.h>

namespace jagged {
namespace {

namespace autograd = torch::autograd;
using autograd::variable_list;

// Whether the backward pass under way gives gradients to jagged tensors alone.
bool differentiates_only_jagged() {
  const auto* nodes = autograd::get_current_graph_task_exec_info();
  return nodes != nullptr && !nodes->empty() && std::ranges::all_of(*nodes, [](const auto& entry) {
           const auto& [node, info] = entry;
           // A write to a view lists nodes from outside the graph, which may be gone by now.
           const bool is_wanted =
               info.captures_ ||
               (info.needed_ && autograd::get_current_graph_task_nodes_in_graph()->contains(node) &&
                dynamic_cast<autograd::AccumulateGrad*>(node));
           // An input that the outputs do not depend on gets a node with no inputs.
           return !is_wanted || node->num_inputs() == 0 ||
                  node->input_metadata(0).is_nested_tensor();
         });
}

struct UnwrapBackward final : autograd::Node {
  Structure structure;
  ScopePtr scope;

  UnwrapBackward(Structure own, ScopePtr of) : structure(std::move(own)), scope(std::move(of)) {}
  std::string name() const override { return "JaggedUnwrapBackward"; }
  variable_list apply(variable_list&& grads) override {
    if (!grads[0].defined()) {
      return {Tensor()};
    }
    const Enter unwatched(nullptr, true);
    Tensor grad = wrap({grads[0], structure});
    impl_of(grad).set_scope(scope);
    return {std::move(grad)};
  }
};

struct WrapBackward final : autograd::Node {
  Structure structure;
  ScopePtr scope;

  WrapBackward(Structure own, ScopePtr of) : structure(std::move(own)), scope(std::move(of)) {}
  std::string name() const override { return "JaggedWrapBackward"; }
  variable_list apply(variable_list&& grads) override {
    if (!grads[0].defined()) {
      return {Tensor()};
    }
    // A tensor that all sequences share gets the sum of their gradients, and no split could undo
    // it.
    if (scope && scope->watcher != nullptr && !scope->is_resumed() &&
        !differentiates_only_jagged()) {
      scope->refuse("it takes the gradient of a tensor that all sequences share");
    }
    const Enter unwatched(nullptr, true);
    // The engine cannot compare lengths or the place of the batch dim, so that is done here.
    const Tensor grad = current(grads[0]);
    TORCH_CHECK(
        position_of(grad) == structure.batch,
        "backward: a gradient must have its batch dim where its tensor does, but got shape ",
        grad.sym_sizes(), ". Make it with ones_like or another op on the tensor");
    const Tensor values = values_as("backward", unwrap(grad), structure);
    return {structure.raggedness->with_zero_holes(values, structure.dim - 1)};
  }
};

// Whether x has one owner, and neither a history nor a tangent.
bool is_fresh(const Tensor& x) {
  return x.unsafeGetTensorImpl()->autograd_meta() == nullptr && x.use_count() == 1;
}

bool has_tangent(const Tensor& x) {
  return x._fw_grad(0).defined();
}

// A tangent is stored as its primal is, so it crosses with no op. That matters under torch.func,
// where an op's result would belong to the innermost level, and not to the primal's.
void pass_tangent(const Tensor& input, const Tensor& output, const Structure& structure) {
  const Tensor& tangent = input._fw_grad(0);
  const Tensor own =
      is_jagged(input) ? unwrap_view(tangent).values : wrap_view({tangent, structure});
  autograd::AutogradMeta& meta = *autograd::impl::materialize_autograd_meta(output);
  meta.fw_grad_ = std::make_shared<autograd::ForwardGrad>();
  meta.fw_grad_->set_value(own, 0);
}

template <class Backward>
void record(const Tensor& input, const Tensor& output, const Structure& structure) {
  if (has_tangent(input)) {
    pass_tangent(input, output, structure);
  }
  if (records_gradient(input)) {
    const auto node =
        make_node<Backward>(structure, impl_of(is_jagged(input) ? input : output).scope());
    node->set_next_edges(autograd::collect_next_edges(input));
    // The engine cannot pass a jagged gradient from one stream to another. So this node takes the
    // stream of the next, and it is the dense gradient before it that crosses.
    const bool crosses = is_jagged(input) && !input.is_cpu() && !is_opaque(output);
    const c10::OptionalStreamGuard guard(crosses ? node->next_edge(0).function->stream()
                                                 : std::nullopt);
    autograd::set_history(output, node);
  }
}

bool tracks_views() {
  return !c10::impl::tls_is_dispatch_key_excluded(c10::DispatchKey::ADInplaceOrView);
}

Tensor as_view(const Tensor& base, const Tensor& view, std::unique_ptr<autograd::ViewFunc> replay,
               std::function<Tensor(const Tensor&)> reverse) {
  using Meta = autograd::CreationMeta;
  const Meta meta = c10::InferenceMode::is_enabled() ? Meta::INFERENCE_MODE
                    : at::GradMode::is_enabled()     ? Meta::DEFAULT
                                                     : Meta::NO_GRAD_MODE;
  return autograd::as_view(base, view, true, true, std::move(replay), std::move(reverse), meta);
}

struct UnwrapReplay final : autograd::ViewFunc {
  // Views that the user takes of exposed values are replayed at their old storage offsets.
  bool exposed_at_offset;

  explicit UnwrapReplay(bool exposed) : exposed_at_offset(exposed) {}
  Tensor operator()(const Tensor& base) const override {
    TORCH_CHECK(
        !exposed_at_offset || base.sym_storage_offset() != 0,
        "values(): cannot differentiate a write through the values of a jagged tensor that begins "
        "part-way into its storage. Write to the jagged tensor itself, or clone it first");
    return unwrap_view(base).values;
  }
  std::unique_ptr<ViewFunc> clone_and_set(std::optional<std::vector<SymInt>>,
                                          std::optional<std::vector<Tensor>>) const override {
    return std::make_unique<UnwrapReplay>(exposed_at_offset);
  }
};

// Shows its tensors so that Dynamo can replace them with fake ones.
struct WrapReplay final : autograd::ViewFunc {
  Structure structure;
  std::optional<std::vector<Tensor>> replacements;

  explicit WrapReplay(Structure of) : structure(std::move(of)) {}
  std::vector<Tensor> get_tensors() const override {
    return replacements ? *replacements : structure.tensors();
  }
  size_t num_tensors() const override { return structure.tensors().size(); }
  Tensor operator()(const Tensor& base) const override {
    return wrap_view({base, replacements ? Structure::from(structure.form(), *replacements,
                                                           base.sym_size(structure.dim - 1))
                                         : structure});
  }
  std::unique_ptr<ViewFunc> clone_and_set(
      std::optional<std::vector<SymInt>>,
      std::optional<std::vector<Tensor>> tensors) const override {
    auto copy = std::make_unique<WrapReplay>(structure);
    copy->replacements = tensors ? tensors : replacements;
    return copy;
  }
};

Tensor values_view(const Tensor& x, bool exposed) {
  const JaggedImpl& impl = impl_of(x);
  const Structure& structure = impl.structure();
  if (is_mapped(impl.values())) {
    return impl.values();
  }
  bool at_offset = false;
  if (exposed && !is_opaque(impl.values())) {
    at_offset = base_of(x).storage_offset() != 0;
  }
  Tensor values = impl.values().tensor_data();
  if (tracks_views()) {
    values = as_view(x, values, std::make_unique<UnwrapReplay>(at_offset),
                     [structure](const Tensor& view) { return wrap_view({view, structure}); });
  }
  record<UnwrapBackward>(x, values, structure);
  return values;
}

// Where Jagged::rows() has the ragged dims that do not hold the cells, ascending.
Dims ones_among_rows(const Structure& structure) {
  Dims ones;
  for (const int64_t d : structure.ragged_dims()) {
    if (d != structure.dim) {
      ones.push_back(d < structure.dim ? d : d - 1);
    }
  }
  return ones;
}

// The cells of `from` in the order of `to`, whose sides are these of its own.
Tensor reordered(const Tensor& cells, const Box& from, const Box& to, at::IntArrayRef order) {
  if (order.size() == 2 && cells.is_cpu() && !is_opaque(cells) && !is_watched() &&
      !cells.is_conj() && !cells.is_neg()) {
    const Raggedness &down = *from.side(0), &across = *from.side(1);
    return prim::transposed_cells(cells, down.offsets(), across.offsets(), down.row_count(),
                                  across.row_count());
  }
  const std::vector<Tensor> all = from.strides();
  std::vector<Tensor> strides;
  std::ranges::transform(order, std::back_inserter(strides), [&](int64_t d) { return all[d]; });
  return cells.index_select(0, to.places(from.cells()->starts(), strides));
}

} // namespace

bool records_gradient(const Tensor& tensor) {
  using c10::DispatchKey;
  using c10::impl::tls_is_dispatch_key_excluded;
  // Inference mode excludes autograd, but a transform lets it back in for each op that it gets.
  const auto is_let_back_in = [] {
    return is_in_transform() &&
           !tls_is_dispatch_key_excluded(DispatchKey::FuncTorchDynamicLayerFrontMode) &&
           !tls_is_dispatch_key_excluded(DispatchKey::ADInplaceOrView);
  };
  return tensor.requires_grad() && at::GradMode::is_enabled() &&
         (!tls_is_dispatch_key_excluded(DispatchKey::AutogradFunctionality) || is_let_back_in());
}

bool has_foreign_history(const Tensor& x) {
  const autograd::Node* node = autograd::impl::grad_fn_unsafe(x);
  return node != nullptr && typeid(*node) != typeid(WrapBackward);
}

bool may_be_differentiated(const Tensor& tensor) {
  return records_gradient(tensor) || has_tangent(tensor) || is_wrapper(stored_elements(tensor));
}

Tensor Jagged::cells() const {
  if (structure.has_one_ragged_dim()) {
    return rows();
  }
  const Dims ones = ones_among_rows(structure);
  return rows().squeeze(ones);
}

Jagged Jagged::from_cells(const Tensor& cells, Structure structure) {
  Tensor rows = cells;
  for (const int64_t d : ones_among_rows(structure)) {
    rows = rows.unsqueeze(d);
  }
  return from_rows(rows, std::move(structure));
}

Jagged Jagged::in_order(at::IntArrayRef dims) const {
  const Dims own = structure.stored_order();
  if (dims.equals(own)) {
    return *this;
  }
  const auto sides = at::IntArrayRef(own).slice(structure.outer.size());
  dims = dims.slice(structure.outer.size());
  Dims order;
  for (const int64_t d : dims) {
    order.push_back(std::ranges::find(sides, d) - sides.begin());
  }
  const BoxPtr box = structure.box->in_order(order);
  const Tensor moved = reordered(rows(), *structure.box, *box, order);
  Structure result = Structure::of(box, dims, structure.batch);
  result.outer = structure.outer;
  return {move_dim(moved, 0, dim() - 1).transpose(dim() - 1, dims[0] - 1), std::move(result)};
}

Jagged Jagged::with_first(int64_t first) const {
  Dims dims = structure.stored_order();
  std::ranges::stable_partition(dims, [&](int64_t d) { return d == first; });
  return in_order(dims);
}

Jagged Jagged::with_last(int64_t last) const {
  if (structure.last_dim() == last) {
    return *this;
  }
  Dims dims = structure.stored_order();
  std::ranges::stable_partition(dims, [&](int64_t d) { return d != last; });
  return in_order(dims);
}

Jagged unwrap(const Tensor& x) {
  const JaggedImpl& impl = impl_of(x);
  // The gradient of a slice stays packed until it is added up.
  if (impl.structure().raggedness->is_slice() && !is_in_transform() && !has_tangent(x) &&
      !is_wrapper(impl.values())) {
    Jagged rows = Jagged{impl.values(), impl.structure()}.packed();
    record<UnwrapBackward>(x, rows.values, rows.structure);
    return rows;
  }
  Jagged result{
      records_gradient(x) || has_tangent(x) ? without_history(impl.values()) : impl.values(),
      impl.structure()};
  record<UnwrapBackward>(x, result.values, result.structure);
  if (result.raggedness().has_holes()) {
    return result.packed();
  }
  return result;
}

Tensor wrap(const Jagged& x) {
  Tensor result =
      JaggedImpl::make(is_fresh(x.values) ? x.values : without_history(x.values), x.structure);
  record<WrapBackward>(x.values, result, x.structure);
  return result;
}

Tensor wrap(Jagged&& x) {
  return is_fresh(x.values) && !is_wrapper(x.values)
             ? JaggedImpl::make(std::move(x.values), std::move(x.structure))
             : wrap(std::as_const(x));
}

Jagged unwrap_view(const Tensor& x) {
  return {values_view(x, false), structure_of(x)};
}

Tensor exposed_values(const Tensor& x) {
  return values_view(x, true);
}

Tensor wrap_view(Jagged x) {
  if (is_mapped(x.values)) {
    return wrap(x);
  }
  Tensor result = JaggedImpl::make(x.values.tensor_data(), std::move(x.structure));
  if (tracks_views()) {
    result = as_view(x.values, result, std::make_unique<WrapReplay>(structure_of(result)),
                     [](const Tensor& view) { return unwrap_view(view).values; });
  }
  record<WrapBackward>(x.values, result, structure_of(result));
  return result;
}

Tensor view_of(const Tensor& x, Jagged view) {
  Tensor result = wrap_view(std::move(view));
  impl_of(result).set_origin(impl_of(x).origin());
  return result;
}

Tensor with_batch(const Tensor& x, BatchPosition position) {
  if (position_of(x) == position) {
    return x;
  }
  Jagged view = unwrap_view(x);
  view.structure.batch = position;
  return view_of(x, std::move(view));
}

Tensor values_as(std::string_view op, const Jagged& x, const Structure& target) {
  const Structure& own = x.structure;
  if (own.has_one_ragged_dim() && target.has_one_ragged_dim() && own.dim == target.dim) {
    target.raggedness->require_same_lengths(op, *own.raggedness);
    return x.values;
  }
  const Dims ours = own.ragged_dims(), theirs = target.ragged_dims();
  TORCH_CHECK(ours == theirs, op,
              ": jagged operands must be ragged in the same dims, but one is ragged in dims ",
              at::IntArrayRef(ours), " and the other in dims ", at::IntArrayRef(theirs));
  if (own.outer.size() != target.outer.size()) {
    // A box is also a list of lists. Both then have their first dim's rows as a batch.
    const int64_t first = target.first().dim;
    TORCH_CHECK(!own.has_levels() || own.first().dim == first, op,
                ": a list of lists must meet operands that are stored in the order of its dims");
    const Jagged ordered = own.has_levels() ? x : x.with_first(first);
    target.along(first)->require_same_lengths(op, *own.along(first));
    const Structure from = ordered.structure.without_first(), to = target.without_first();
    return values_as(op, {ordered.values.transpose(ordered.dim() - 1, from.dim - 1), from}, to)
        .transpose(to.dim - 1, target.dim - 1);
  }
  for (const Axis& axis : target.axes()) {
    axis.lengths->require_same_lengths(op, *own.along(axis.dim));
  }
  return x.in_order(target.stored_order()).values;
}

} // namespace jagged
