#include "ops/aten/engine/write.h"

#include "core/layout/ragged_size.h"
#include "ops/aten/engine/origin.h"

#include <c10/util/ScopeExit.h>

namespace jagged {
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

void put_selected(const Jagged& target, const Selector& select, const Tensor& value,
                  bool accumulate) {
  const Tensor ids = select(element_numbers(target));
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

// A version counter misses writes in inference mode and through `data`, so this reads the elements.
bool holds_same(const Tensor& source, const Selector& select, const Jagged& contents) {
  const at::NoGradGuard no_grad;
  const Tensor now = values_like(select(source), contents.structure);
  const Tensor& then = contents.values;
  const Tensor same = now.eq(then).logical_or(now.ne(now).logical_and(then.ne(then)));
  return innermost(same).all().item<bool>();
}

void check_writable(const Origin& origin, const Tensor& target) {
  TORCH_CHECK_NOT_IMPLEMENTED(
      origin.read_only_maker == nullptr || !is_opaque(stored_elements(target)),
      "a write to this result of ", origin.read_only_maker, " cannot be traced");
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
  origin.for_each_source([&](const Tensor& source, const Selector& select) {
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
  origin.for_each_source([&](const Tensor& source, const Selector& select) {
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

} // namespace

void write_into(const Tensor& target, c10::function_ref<void(const Jagged&)> body) {
  const OriginPtr origin = impl_of(target).origin();
  if (!origin) {
    return write_here(target, body);
  }
  check_writable(*origin, target);
  const auto restore = c10::make_scope_exit(
      [&, was = origin->is_being_written.exchange(true)] { origin->is_being_written = was; });
  write_here(target, body);
  write_back(*origin, target);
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
  if (outer && !outer->has_own_elements()) {
    outer = nullptr;
  }
  if (outer) {
    select = [way = way_to_view(outer->contents, source),
              rest = std::move(select)](const Tensor& whole) { return rest(way(whole)); };
  }
  auto origin = std::make_shared<Origin>(
      copy, std::make_shared<Path>(std::move(select), outer, outer ? outer->path : nullptr));
  origin->read_only_maker = read_only_maker;
  if (outer) { // x may have been detached from that copy
    origin->records_gradients = origin->records_gradients && outer->records_gradients &&
                                base_of(x).is_same(base_of(outer->whole()));
  }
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

void require_writable(const Tensor& x) {
  const InRule in_rule;
  check_writable(*origin_of(x), x);
}

void pass_on_write(const Tensor& x) {
  write_back(*origin_of(x), x);
}

Tensor original_of(const Tensor& x) {
  const Tensor root = origin_of(x) ? origin_of(x)->root : Tensor();
  const Tensor earlier = root.defined() ? original_of(root) : root;
  return earlier.defined() ? earlier : root;
}

Tensor behind(const Tensor& x) {
  const Tensor original = original_of(x);
  return original.defined() ? original : x;
}

bool is_up_to_date(const Tensor& copy) {
  const Origin& origin = *impl_of(copy).origin();
  bool same = origin.read_only_maker == nullptr && !may_be_differentiated(origin.root);
  origin.for_each_source([&](const Tensor& source, const Selector& select) {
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

} // namespace jagged
