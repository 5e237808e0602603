#include "ops/aten/engine/write.h"

#include "core/layout/ragged_size.h"
#include "core/tensor/marks.h"

#include <c10/core/impl/TorchDispatchModeTLS.h>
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

namespace {

// Here a Jagged with no raggedness stands for a dense tensor.
Tensor as_tensor(const Jagged& x) {
  return x.structure.raggedness ? wrap(x) : x.values;
}

Tensor stored(const Tensor& x) {
  return is_jagged(x) ? impl_of(x).values() : x;
}

// x without the places at which `layout` shows an element again, as after expand.
Tensor without_repeats(Tensor x, const Tensor& layout) {
  for (int64_t d = 0; d < layout.dim(); ++d) {
    if (TORCH_STATICALLY_KNOWN_TRUE(layout.sym_stride(d).sym_eq(0)) &&
        !TORCH_STATICALLY_KNOWN_TRUE(layout.sym_size(d).sym_le(1))) {
      x = x.slice(d, 0, 1);
    }
  }
  return x;
}

Tensor values_like(const Tensor& x, const Structure& structure) {
  return structure.raggedness ? values_as("assignment", unwrap(x), structure) : x;
}

// It grows with each of our writes to the tensor's memory, and with those to some other memory. A
// version counter misses writes through `data`.
std::atomic<uint32_t>& write_count(const Tensor& x) {
  static std::array<std::atomic<uint32_t>, 1021> counts;
  const auto address = reinterpret_cast<uintptr_t>(storage_beneath(x).unsafeGetStorageImpl());
  return counts[address % counts.size()];
}

} // namespace

// Shared by a copy and all its views.
struct Origin {
  const char* read_only_maker = nullptr;
  Jagged contents; // the whole copy, without autograd history
  // The whole copy with its history. A jagged one holds this origin, and a dense one is held by it.
  c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> variable{
      Tensor().getIntrusivePtr()};
  Tensor dense;
  bool records_gradients = at::GradMode::is_enabled();
  std::shared_ptr<Path> path;
  Tensor root;
  std::atomic<int64_t> root_version = 0, root_writes = 0; // when the copy last matched it
  // An inference root's first elements, where they are quicker to compare than the copy's.
  Tensor root_at_first;
  std::atomic<bool> has_changed = false;

  Tensor whole() const {
    const Tensor alive(variable.lock());
    return alive.defined() ? alive : as_tensor(contents);
  }
  void matches_root() {
    root_version = version_of(root);
    root_writes = write_count(root);
  }
};

namespace {

// values[ids] = value, where ids count the elements in order.
void put_elements(const Tensor& values, Tensor ids, const Tensor& value, bool accumulate) {
  if (values.is_contiguous_or_false()) {
    const ReplayViews replay;
    values.view(-1).index_put_(c10::List<OptionalTensor>{ids}, value, accumulate);
    return;
  }
  std::vector<OptionalTensor> indices(values.dim());
  for (int64_t d = values.dim() - 1; d >= 0; --d) {
    const at::Scalar size(values.sym_size(d).max(1));
    indices[d] = ids.remainder(size);
    ids = ids.div(size, "floor");
  }
  values.index_put_(c10::List<OptionalTensor>(indices), value, accumulate);
}

// write_into, without a look at the origin.
void write_here(const Tensor& target, c10::function_ref<void(const Jagged&)> body) {
  ++write_count(target);
  if (!is_jagged(target)) {
    return body({target, {}});
  }
  Jagged view = unwrap_view(target);
  if (!view.raggedness().has_holes()) {
    return body(view);
  }
  const Jagged real = view.packed();
  const Tensor copy = real.values.is_view() ? real.values.clone() : real.values;
  body({copy, real.structure});
  view.values.index_copy_(view.dim() - 1, view.raggedness().stored_rows(), copy);
}

// Selecting from the elements' own numbers tells where each selected element came from.
void put_selected(const Jagged& target, const Selector& select, const Tensor& value,
                  bool accumulate) {
  const Tensor all = iota(target.values.sym_numel(), target.values.device())
                         .view_symint(target.values.sym_sizes());
  const Tensor ids = select(as_tensor({all, target.structure}));
  // Under vmap, what the target makes has its mapped dims.
  const auto blank = [&](const Tensor& like) {
    return target.values.new_empty_symint(like.sym_sizes());
  };
  if (!is_jagged(ids)) {
    return put_elements(target.values, ids,
                        is_jagged(value) ? blank(ids).copy_(value) : value.clone(), accumulate);
  }
  const Jagged places = unwrap(ids);
  const Tensor fitted = wrap({blank(places.values), places.structure}).copy_(value);
  put_elements(target.values, places.values,
               values_as("assignment", unwrap(fitted), places.structure), accumulate);
}

// Each tensor that the copy was made from and that still exists, with the way from it to the copy.
void for_each_source(const Origin& origin,
                     c10::function_ref<void(const Tensor&, const Selector&)> visit) {
  std::vector<const Path*> steps;
  const Selector select = [&](const Tensor& source) {
    return std::accumulate(steps.rbegin(), steps.rend(), source,
                           [](const Tensor& x, const Path* step) { return step->select(x); });
  };
  for (const Path* step = origin.path.get(); step != nullptr; step = step->before.get()) {
    steps.push_back(step);
    if (!step->before) {
      visit(origin.root, select);
    } else if (const OriginPtr copy = step->source.lock()) {
      visit(copy->whole(), select);
    }
  }
}

// A version counter misses writes in inference mode and through `data`, so this reads the elements.
bool holds_same(const Tensor& source, const Selector& select, const Jagged& contents) {
  const at::NoGradGuard no_grad;
  const Tensor now = values_like(select(source), contents.structure);
  const Tensor& then = contents.values;
  const Tensor same = now.eq(then).logical_or(now.ne(now).logical_and(then.ne(then)));
  return innermost(same).all().item<bool>();
}

void check_writable(const Origin& origin, const Tensor& target) {
  TORCH_CHECK_NOT_IMPLEMENTED(origin.read_only_maker == nullptr || !is_opaque(stored(target)),
                              "a write to this result of ", origin.read_only_maker,
                              " cannot be traced");
  TORCH_CHECK(origin.read_only_maker == nullptr, "cannot write in place to this result of ",
              origin.read_only_maker,
              ": it is a copy, so the write would not reach the original. Clone it first");
  // The same elements may have a new history, which the write would cut off.
  const bool opaque = is_opaque(origin.contents.values);
  const bool same_version = version_of(origin.root) == origin.root_version;
  TORCH_CHECK_NOT_IMPLEMENTED(same_version || !opaque,
                              "a write to a slice of a jagged tensor that has since changed needs "
                              "the elements, which are unknown while tracing");
  bool fresh = same_version || !may_be_differentiated(origin.root);
  for_each_source(origin, [&](const Tensor& source, const Selector& select) {
    fresh = fresh && (opaque || holds_same(source, select, origin.contents));
  });
  TORCH_CHECK(fresh,
              "cannot write in place to this slice of a jagged tensor: it is a copy, and the "
              "tensor has changed since it was made. Slice again, or clone the slice");
  TORCH_CHECK(
      !(records_gradient(origin.root) && origin.root.is_leaf()),
      "a view of a leaf Variable that requires grad is being used in an in-place operation.");
}

void write_back(Origin& origin, const Tensor& target) {
  const bool detached = origin.root.requires_grad() && !target.requires_grad();
  const at::AutoGradMode mode(at::GradMode::is_enabled() && !detached);
  const InRule in_rule;
  const Tensor written = origin.whole();
  for_each_source(origin, [&](const Tensor& source, const Selector& select) {
    const Path& path = *origin.path;
    if (path.before || !path.put || !path.put(source, written)) {
      write_here(source, [&](const Jagged& rows) { put_selected(rows, select, written, false); });
    }
  });
  const int64_t before = origin.root_version;
  origin.matches_root();
  for (const Path* step = origin.path.get(); step != nullptr; step = step->before.get()) {
    if (const OriginPtr copy = step->source.lock(); copy && copy->root_version == before) {
      copy->matches_root();
    }
  }
}

// The way from a copy to one of its views, which is known by its sizes and strides alone.
Selector way_to_view(const Jagged& copy, const JaggedImpl& view) {
  const auto listed = [](SymIntArrayRef numbers) { return concat({}, numbers); };
  return [sizes = listed(copy.values.sym_sizes()), strides = listed(copy.values.sym_strides()),
          copy_structure = copy.structure, view_sizes = listed(view.values().sym_sizes()),
          view_strides = listed(view.values().sym_strides()),
          offset = view.values().sym_storage_offset() - copy.values.sym_storage_offset(),
          view_structure = view.structure()](const Tensor& like_copy) {
    const Tensor values = values_like(like_copy, copy_structure);
    const Tensor laid_out = values.new_empty_strided_symint(sizes, strides).copy_(values);
    return wrap({laid_out.as_strided_symint(view_sizes, view_strides, offset), view_structure});
  };
}

OriginPtr new_origin(const Tensor& copy, std::shared_ptr<Path> path) {
  auto origin = std::make_shared<Origin>();
  origin->contents = is_jagged(copy) ? Jagged{impl_of(copy).values(), structure_of(copy)}
                                     : Jagged{without_history(copy), {}};
  origin->variable = decltype(origin->variable)(copy.getIntrusivePtr());
  origin->path = std::move(path);
  return origin;
}

// Whether a write has shown that the tensor's batch dim was guessed wrongly; see undecided.h.
bool is_replaced(const Tensor& x) {
  return is_jagged(x) && impl_of(x).guess() && impl_of(x).guess()->replacement().defined();
}

// Whether the copy shares no element with its root, and has a place for each of its own.
bool has_own_elements(const Origin& origin) {
  return origin.read_only_maker == nullptr ||
         (origin.path->select &&
          TORCH_STATICALLY_KNOWN_TRUE(
              origin.contents.values.unsafeGetTensorImpl()->sym_is_non_overlapping_and_dense()));
}

void require_readable(const Origin& origin, bool is_readable) {
  TORCH_CHECK(is_readable, "cannot read this result of ", origin.read_only_maker,
              ": it is a copy, and the original has changed since it was made. Make it again");
}

// A copy that shares the root's memory sees its values, but not the history of a write to it.
bool misses_history(const Origin& origin, const Tensor& x) {
  const auto base = [](const Tensor& t) { return t.is_view() ? Tensor(t._base()) : t; };
  return at::GradMode::is_enabled() && origin.records_gradients &&
         version_of(origin.root) != origin.root_version && !base(origin.root).is_leaf() &&
         !base(origin.root).is_same(base(x));
}

// Gives the copy these values. `is_counted` says that autograd knows of the change.
void refresh(const Origin& origin, const Tensor& x, const Tensor& now, bool is_counted) {
  const Tensor& memory = origin.contents.values;
  const bool has_history = is_counted && may_be_differentiated(now);
  // To compare on a device would be to wait for it.
  const bool compares = !has_history && !is_opaque(memory) && (memory.is_cpu() || is_counted);
  if (compares && memory.equal(now)) {
    return;
  }
  require_readable(origin, !is_replaced(x) && (!has_history || has_own_elements(origin)));
  if (has_history) {
    write_here(origin.whole(), [&](const Jagged& rows) { rows.values.copy_(now); });
  } else {
    ++write_count(memory);
    without_repeats(is_counted ? memory : memory.variable_data(), memory)
        .copy_(without_repeats(now, memory));
  }
  if (is_jagged(x) && impl_of(x).guess() && (compares || is_counted)) {
    impl_of(x).guess()->settle(); // no record of its making has this change
  }
}

} // namespace

void write_into(const Tensor& target, c10::function_ref<void(const Jagged&)> body) {
  const OriginPtr origin = impl_of(target).origin();
  if (origin) {
    check_writable(*origin, target);
  }
  write_here(target, body);
  if (origin) {
    write_back(*origin, target);
  }
}

void assign(const Tensor& x, const Selector& select, const Tensor& given, bool accumulate) {
  const Tensor selected = select(x);
  Tensor value = cast(given, x.scalar_type());
  while ((!is_jagged(value) || has_hidden_batch(value)) && value.dim() > selected.dim() &&
         is_number(value.sym_size(0), 1)) {
    value = value.squeeze(0);
  }
  if (!accumulate && !is_opaque(impl_of(x).values()) && shares_memory(selected, x) &&
      (is_jagged(selected) || !impl_of(x).origin())) {
    ++write_count(x);
    selected.copy_(value);
    return;
  }
  TORCH_CHECK(is_jagged(selected) || !is_jagged(value) || position_of(value).is_uniform(),
              "assignment: cannot write a jagged tensor of shape ", value.sym_sizes(),
              " to dense elements of shape ", selected.sym_sizes());
  write_into(x, [&](const Jagged& target) { put_selected(target, select, value, accumulate); });
}

bool assign_position(const Tensor& x, int64_t dim, int64_t index, const Tensor& value) {
  const Structure& structure = structure_of(x);
  const Raggedness& own = *structure.raggedness;
  if (!structure.batch.is_first() || !structure.has_one_ragged_dim() || structure.dim != dim ||
      own.opaque() || impl_of(x).origin() || is_jagged(value) || value.dim() >= x.dim() ||
      index < -own.facts().shortest || index >= own.facts().shortest) {
    return false;
  }
  ++write_count(x);
  const ReplayViews replay;
  const Tensor rows = (index < 0 ? own.starts() + own.lengths() : own.starts()) + index;
  unwrap_view(x).rows().index_put_(c10::List<OptionalTensor>{rows},
                                   value.to(x.device(), x.scalar_type(), false, /*copy=*/true));
  return true;
}

Tensor in_place_of_view(const Tensor& copy, const Tensor& x, Selector select, Putter put) {
  const JaggedImpl& source = impl_of(x);
  OriginPtr outer = source.origin();
  const char* read_only_maker = outer ? outer->read_only_maker : nullptr;
  if (lacks_original(x)) {
    return read_only(copy, read_only_maker);
  }
  // Where no way leads from the outer copy to x, x itself is the root.
  if (outer && (outer->contents.values.dtype() != x.dtype() || source.values().is_conj() ||
                source.values().is_neg())) {
    read_only_maker = "slicing a slice that is viewed as another type";
    outer = nullptr;
  }
  if (outer && !has_own_elements(*outer)) {
    outer = nullptr;
  }
  if (outer) {
    select = [way = way_to_view(outer->contents, source),
              rest = std::move(select)](const Tensor& whole) { return rest(way(whole)); };
  }
  OriginPtr origin = new_origin(
      copy, std::make_shared<Path>(std::move(select), outer, outer ? outer->path : nullptr));
  origin->read_only_maker = read_only_maker;
  origin->dense = is_jagged(copy) ? Tensor() : copy;
  origin->path->put = std::move(put);
  origin->root = outer ? outer->root : x;
  origin->root_version = outer ? outer->root_version.load() : version_of(x);
  origin->root_writes = outer ? outer->root_writes.load() : write_count(x).load();
  origin->root_at_first = outer && !outer->has_changed ? outer->root_at_first : Tensor();
  Tensor result = is_jagged(copy) ? copy : unmarked_alias(copy);
  set_origin(result, std::move(origin));
  return result;
}

void bring_up_to_date(const Tensor& x) {
  const OriginPtr& origin = origin_of(x);
  if (!origin || lacks_original(x) || is_in_rule() || (is_jagged(x) && impl_of(x).scope())) {
    return;
  }
  if (origin->read_only_maker == nullptr && is_replaced(x)) {
    return bring_up_to_date(current(x));
  }
  bring_up_to_date(origin->root);
  if (!origin->path->select) {
    return require_readable(*origin, !misses_history(*origin, x));
  }
  const Tensor& memory = origin->contents.values;
  // A wrapper's version does not count every write beneath it.
  const bool has_new_version =
      version_of(origin->root) != origin->root_version ||
      (is_wrapper(memory) && write_count(origin->root) != origin->root_writes);
  // Nothing counts the writes to an inference tensor's dense views.
  const bool may_differ =
      has_new_version ||
      (!is_opaque(memory) && (origin->root.is_inference() || is_replaced(origin->root) ||
                              write_count(origin->root) != origin->root_writes));
  // The backward pass needs what the forward pass saw, and a compiler reads no real elements.
  if (!may_differ || torch::autograd::get_current_graph_task_id() != -1 ||
      (!is_opaque(memory) &&
       c10::impl::TorchDispatchModeTLS::get_mode(c10::impl::TorchDispatchModeKey::FAKE))) {
    return;
  }
  const Enter in_rule(nullptr, true);
  if (origin->root_at_first.defined() && !origin->has_changed && !is_replaced(origin->root) &&
      origin->root_at_first.equal(stored(origin->root))) {
    return;
  }
  origin->has_changed = true;
  std::optional<c10::InferenceMode> inference;
  if (memory.is_inference() != c10::InferenceMode::is_enabled()) {
    inference.emplace(memory.is_inference());
  }
  const at::AutoGradMode mode(has_new_version && origin->records_gradients);
  for_each_source(*origin, [&](const Tensor& source, const Selector& select) {
    if (source.is_same(origin->root)) {
      refresh(*origin, x, values_like(select(source), origin->contents.structure), has_new_version);
    }
  });
  origin->matches_root();
}

void require_writable(const Tensor& x) {
  const InRule in_rule;
  check_writable(*origin_of(x), x);
}

void pass_on_write(const Tensor& x) {
  write_back(*origin_of(x), x);
}

Tensor original_of(const Tensor& x) {
  return origin_of(x) ? origin_of(x)->root : Tensor();
}

bool is_up_to_date(const Tensor& copy) {
  const Origin& origin = *impl_of(copy).origin();
  bool same = origin.read_only_maker == nullptr && !may_be_differentiated(origin.root);
  for_each_source(origin, [&](const Tensor& source, const Selector& select) {
    same = same && holds_same(source, select, origin.contents);
  });
  return same;
}

Tensor read_only(const Tensor& copy, const char* made_by) {
  const auto origin = std::make_shared<Origin>();
  origin->read_only_maker = made_by;
  set_origin(copy, origin);
  return copy;
}

bool lacks_original(const Tensor& copy) {
  return origin_of(copy) && !origin_of(copy)->path;
}

void follow(const Tensor& copy, const Tensor& x, Selector select) {
  if (!is_jagged(copy) || !lacks_original(copy) || origin_of(copy) == origin_of(x)) {
    return;
  }
  // What shares its memory with x needs only that x is up to date.
  Selector as_user;
  if (!shares_memory(copy, x)) {
    as_user = [select = std::move(select)](const Tensor& whole) {
      const Enter outside(nullptr);
      return select(whole);
    };
  }
  OriginPtr origin = new_origin(copy, std::make_shared<Path>(std::move(as_user), nullptr, nullptr));
  origin->read_only_maker = origin_of(copy)->read_only_maker;
  origin->root = x;
  origin->matches_root();
  if (const Tensor all = stored(x); origin->path->select && x.is_inference() && x.is_cpu() &&
                                    !is_opaque(all) && !is_wrapper(all) && !is_watched() &&
                                    !is_opaque(stored(copy)) &&
                                    all.numel() <= stored(copy).numel()) {
    const InRule in_rule;
    origin->root_at_first = all.clone();
  }
  set_origin(copy, std::move(origin));
}

void follow_instead(const Tensor& copy, const Tensor& alias, const Tensor& x) {
  if (const OriginPtr& origin = origin_of(copy); origin && origin->root.is_same(alias)) {
    origin->root = x;
  }
}

} // namespace jagged
