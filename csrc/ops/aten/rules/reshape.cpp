// view, reshape, flatten and unflatten. They keep the order of the elements: sequence after
// sequence, each laid out as a dense tensor is.
#include "core/layout/required_ops.h"
#include "core/tensor/construct.h"
#include "core/tracing/untraced_op.h"
#include "ops/aten/engine/align.h"
#include "ops/aten/engine/level.h"
#include "ops/aten/engine/write.h"
#include "ops/aten/helpers/along.h"
#include "ops/aten/lists/rules.h"

#include <ATen/TensorUtils.h>

namespace jagged {
namespace {

bool is_inferred(const SymInt& size) {
  return is_number(size, -1);
}

bool is_one(const SymInt& size) {
  return is_number(size, 1);
}

// Values as three groups of dims: `before` the packed dim, its rows, and `after` it.
struct Groups {
  Structure structure;
  SymShape values;

  const Raggedness& raggedness() const { return *structure.raggedness; }
  SymInt before() const { return product(SymIntArrayRef(values).slice(0, structure.dim - 1)); }
  SymInt after() const { return product(SymIntArrayRef(values).slice(structure.dim)); }
  // The number of elements in the regular dims between each ragged dim and the next.
  SymShape gaps() const {
    const Dims dims = structure.box ? structure.ragged_dims() : Dims();
    SymShape all;
    for (size_t i = 1; i < dims.size(); ++i) {
      all.push_back(product(SymIntArrayRef(values).slice(dims[i - 1], dims[i] - dims[i - 1] - 1)));
    }
    return all;
  }
  bool has_gaps() const { return !known_equal(product(gaps()), 1); }
  bool is_ascending() const {
    return !structure.box || std::ranges::is_sorted(structure.stored_order());
  }
  bool cells_in_order() const { return is_ascending() && !has_gaps(); }
};

Groups groups_of(const Jagged& x) {
  return {x.structure, SymShape(x.values.sym_sizes().begin(), x.values.sym_sizes().end())};
}

// All the elements in order, as a tensor of any shape. Only with no dims before the rows is it a
// view.
Tensor elements(const Jagged& given) {
  const Jagged x = given.packed().in_order(given.structure.ragged_dims());
  const Groups from = groups_of(x);
  TORCH_CHECK_NOT_IMPLEMENTED(
      from.cells_in_order(),
      "reshape: cannot merge two ragged dims that have other dims between them");
  const SymInt blocks = from.before();
  if (known_equal(blocks, 1)) {
    return x.values;
  }
  const Raggedness& rows = from.raggedness();
  const Tensor starts =
      rows.starts().unsqueeze(1) + iota(blocks, rows.device()) * at::Scalar(rows.row_count());
  const Tensor source = x.values.reshape_symint({blocks * rows.row_count(), from.after()});
  return prim::take_ranges(source, starts.flatten(),
                           offsets_of(rows.lengths().repeat_interleave_symint(blocks)),
                           source.sym_size(0), false);
}

// The reverse of elements().
Tensor arranged(const Tensor& elements, const Groups& to) {
  TORCH_CHECK_NOT_IMPLEMENTED(
      to.cells_in_order(),
      "reshape: cannot make two ragged dims that have other dims between them");
  const SymInt blocks = to.before();
  if (known_equal(blocks, 1)) {
    return elements.reshape_symint(to.values);
  }
  const Raggedness& rows = to.raggedness();
  const Tensor starts = rows.starts() * at::Scalar(blocks) +
                        iota(blocks, rows.device()).unsqueeze(1) * rows.lengths();
  const Tensor source = elements.reshape_symint({blocks * rows.row_count(), to.after()});
  return prim::take_ranges(source, starts.flatten(), rows.tiled(blocks)->offsets(),
                           source.sym_size(0), false)
      .view_symint(to.values);
}

SymInt exact_quotient(const SymInt& total, const SymInt& part, SymIntArrayRef sizes) {
  TORCH_CHECK(expect(part.sym_gt(0)) && expect((total % part).sym_eq(0)),
              "reshape: cannot work out the -1 in ", sizes, ": ", total, " does not divide by ",
              part);
  return total / part;
}

// A batch of n times the size has n sequences in the place of each, and the reverse.
RaggednessPtr for_batch(const RaggednessPtr& lengths, const SymInt& batch, SymIntArrayRef sizes) {
  if (lengths->batch() == batch) {
    return lengths;
  }
  if (batch > 0 && batch < lengths->batch() && lengths->batch() % batch == 0) {
    const Tensor groups = lengths->lengths_to_check().reshape_symint({batch, -1});
    const Tensor first = groups.narrow(1, 0, 1);
    require(groups == first,
            "reshape: sequences that become one must have equal lengths, but sequence {} has {0} "
            "rows and the first of its group {1}",
            {groups, first});
    return Raggedness::from_lengths(first.flatten())->to(lengths->device());
  }
  TORCH_CHECK(lengths->batch() > 0 && batch % lengths->batch() == 0,
              "reshape: the first of the sizes ", sizes,
              " must be a multiple or divisor of the batch size, ", lengths->batch());
  return Raggedness::from_lengths(
             lengths->lengths_to_check().repeat_interleave_symint(batch / lengths->batch()))
      ->to(lengths->device());
}

// The shape for sizes that name their ragged dims. `own` spares a division by no rows.
Groups named_target(SymIntArrayRef given, const SymInt& numel, const Groups* own) {
  SymShape sizes(given.begin(), given.end());
  Dims dims;
  std::vector<RaggednessPtr> lengths;
  for (int64_t d = 1; d < std::ssize(sizes); ++d) {
    if (is_ragged(sizes[d])) {
      dims.push_back(d);
      lengths.push_back(
          raggedness_of(std::exchange(sizes[d], 1),
                        own != nullptr ? own->structure.along(own->structure.dim) : nullptr));
    }
  }
  const auto structure_for = [&](const SymInt& batch) {
    Axes axes;
    for (size_t i = 0; i < dims.size(); ++i) {
      axes.push_back({dims[i], for_batch(lengths[i], batch, given)});
    }
    return Structure::of(axes);
  };
  const SymInt batch = lengths[0]->batch();
  if (const auto inferred = std::ranges::find_if(sizes, is_inferred); inferred != sizes.end()) {
    *inferred = 1;
    const RaggednessPtr rows = structure_for(batch).raggedness;
    const bool same = own != nullptr && rows->known_same_lengths(own->raggedness());
    const SymInt per_row = same ? own->before() * own->after()
                                : exact_quotient(numel, rows->packed()->row_count(), given);
    const SymInt regular = product(SymIntArrayRef(sizes).slice(1));
    *inferred =
        inferred == sizes.begin()
            ? exact_quotient(batch * per_row, regular, given)
            : exact_quotient(
                  per_row,
                  sizes[0] == batch ? regular : regular * exact_quotient(sizes[0], batch, given),
                  given);
  }
  Groups to{structure_for(sizes[0]), SymShape(sizes.begin() + 1, sizes.end())};
  if (own != nullptr && !own->structure.box && dims.size() == 1 &&
      to.raggedness().known_same_lengths(own->raggedness())) {
    to.structure.raggedness = own->structure.raggedness;
  } else {
    to.structure = to.structure.packed();
  }
  to.values[dims[0] - 1] = to.raggedness().row_count();
  return to;
}

// The shape for sizes whose -1 is the ragged dim.
Groups inferred_target(SymIntArrayRef sizes, const Groups& from) {
  const int64_t dim = std::ranges::find_if(sizes, is_inferred) - sizes.begin();
  Groups to{{nullptr, dim}, SymShape(sizes.begin() + 1, sizes.end())};
  to.values[dim - 1] = 1;
  const SymInt batch = from.raggedness().batch();
  const SymInt had = from.before() * from.after();
  SymInt wanted = product(to.values);
  TORCH_CHECK(expect(wanted.sym_gt(0)), "reshape: cannot work out the -1 in ", sizes);
  if (sizes[0] == batch && had % wanted == 0) {
    to.structure.raggedness = had == wanted ? from.structure.raggedness
                                            : from.raggedness().packed()->scaled(had / wanted);
  } else {
    Tensor counts = from.raggedness().lengths_to_check() * at::Scalar(had);
    if (sizes[0] > batch) {
      const SymInt parts = exact_quotient(sizes[0], batch, sizes);
      counts = counts.repeat_interleave_symint(parts);
      wanted *= parts;
    } else {
      const SymInt merged = exact_quotient(batch, sizes[0], sizes);
      if (!known_equal(to.before(), 1) && !known_equal(merged, 1)) {
        // As in view(prompts, samples, -1): the dims before the -1 would cut across sequences.
        for_batch(from.structure.raggedness, sizes[0], sizes);
      }
      counts = counts.view_symint({sizes[0], merged}).sum(1);
    }
    require(counts.remainder(at::Scalar(wanted)) == 0,
            "reshape: the sizes must divide each sequence's elements, but sequence {} has {0}",
            {counts});
    to.structure.raggedness = Raggedness::from_lengths(counts.div(at::Scalar(wanted), "floor"))
                                  ->to(from.raggedness().device());
  }
  to.values[dim - 1] = to.raggedness().row_count();
  return to;
}

// Whether the first sizes divide up the batch, as (1, B, -1) and (2, B / 2, 3) do, and more follow.
bool keeps_sequences_apart(SymIntArrayRef sizes, const SymInt& batch) {
  SymInt count = 1;
  for (size_t d = 0; d + 1 < sizes.size() && !is_ragged(sizes[d]) && !is_inferred(sizes[d]); ++d) {
    count *= sizes[d];
    if (known_equal(count, batch)) {
      return true;
    }
  }
  return false;
}

Tensor to_dense(const Tensor& self, const Jagged& x, SymShape sizes) {
  if (!sizes.empty() && is_ragged(sizes[0])) {
    // As in view(batch * j, -1).
    const RaggednessPtr times_batch = raggedness_of(sizes[0])->packed();
    TORCH_CHECK(
        x.batch() <= 1 || x.raggedness().opaque() ||
            !times_batch->known_same_lengths(x.raggedness()) ||
            x.raggedness().known_uniform(x.raggedness().facts().longest),
        "reshape: a ragged first size must be a multiple of the batch size, as in batch * j, "
        "but got ",
        SymIntArrayRef(sizes), " for shape ", self.sym_sizes());
    sizes[0] = times_batch->row_count() / x.batch().max(1);
  } else if (keeps_sequences_apart(sizes, x.batch()) &&
             !known_equal(x.batch(), x.raggedness().packed()->row_count())) {
    const Groups from = groups_of(x);
    const SymInt length = std::ranges::any_of(sizes, is_inferred)
                              ? x.raggedness().longest()
                              : product(sizes) / (x.batch() * from.before() * from.after()).max(1);
    x.raggedness().require_length("reshape", length,
                                  c10::str("shape ", self.sym_sizes(), " is given fixed sizes"));
  }
  TORCH_CHECK(!any_ragged(sizes),
              "reshape: the batch size must come before any ragged size, but got ",
              SymIntArrayRef(sizes));
  return elements(x).reshape_symint(sizes);
}

// Where the sizes name the first or the last ragged dim of a box, their -1 is the others.
SymShape with_second_ragged_size(const Tensor& self, SymIntArrayRef given, RaggednessPtr& holder) {
  SymShape sizes = concat({}, given);
  const auto inferred = std::ranges::find_if(sizes, is_inferred);
  if (!is_jagged(self) || !structure_of(self).box || inferred == sizes.end() ||
      std::ranges::count_if(sizes, is_ragged) != 1) {
    return sizes;
  }
  // Heads may move into the batch or out of it.
  const SymInt batch = self.sym_size(0);
  const bool folds = !is_number(sizes[0], batch);
  if (folds && (is_ragged(sizes[0]) || is_inferred(sizes[0]) || sizes[0] < 1 ||
                structure_of(self).raggedness->opaque())) {
    return sizes;
  }
  const auto regular_elements = [](SymIntArrayRef all) {
    SymInt count = 1;
    for (const SymInt& size : all.slice(1)) {
      count *= is_ragged(size) || is_inferred(size) ? 1 : size;
    }
    return count;
  };
  const Box& box = *structure_of(self).box;
  const auto [lengths, factor] = factor_ragged(*std::ranges::find_if(sizes, is_ragged));
  const RaggednessPtr named = folds ? for_batch(lengths, batch, given) : lengths;
  const SymInt had = regular_elements(self.sym_sizes()) * (folds ? batch : 1);
  const SymInt taken = regular_elements(sizes) * factor * (folds ? sizes[0] : 1);
  const bool is_major = named->known_same_lengths(*box.side(0));
  const Sides& sides = box.sides();
  if ((is_major || named->known_same_lengths(*sides.back())) && taken > 0 && had % taken == 0) {
    const Sides others(sides.begin() + (is_major ? 1 : 0), sides.end() - (is_major ? 0 : 1));
    holder = (others.size() == 1 ? others[0] : Box::of(others)->cells())->scaled(had / taken);
    *inferred = ragged_size(holder);
  }
  return sizes;
}

// For two ragged dims with others between them, as when an image is cut into patches.
Tensor reshaped_in_turn(const Tensor& self, const Groups& to) {
  std::vector<Tensor> sequences = self.unbind(0);
  Dims ragged = to.structure.ragged_dims();
  SymShape shape = to.values;
  for (int64_t i = 0; Tensor& sequence : sequences) {
    for (const int64_t d : ragged) {
      shape[d - 1] = numbers(to.structure.along(d)->facts().lengths)[i];
    }
    sequence = sequence.reshape_symint(shape);
    ++i;
  }
  std::ranges::for_each(ragged, [](int64_t& d) { --d; });
  return join_sequences("reshape", sequences, ragged);
}

// Whether dense code would get a view where a reshape of x has had to copy, as it must for holes
// and for dims before the ragged one. That depends on the strides of the rows alone.
bool views_if_dense(const Tensor& x, const Tensor& result) {
  const Tensor& values = impl_of(x).values();
  if (values.is_contiguous_or_false()) {
    return true;
  }
  const Structure& structure = structure_of(x);
  if (is_jagged(result) || is_opaque(values) || !structure.has_one_ragged_dim() ||
      structure.dim != 1 || result.dim() == 0) {
    return false;
  }
  const at::IntArrayRef inner = result.sizes().slice(1);
  const int64_t count = c10::multiply_integers(inner);
  if (count == 0 || values.numel() % count != 0) {
    return false;
  }
  std::vector<int64_t> sizes{values.numel() / count};
  sizes.insert(sizes.end(), inner.begin(), inner.end());
  return at::detail::computeStride(values.sizes(), values.strides(), at::IntArrayRef(sizes))
      .has_value();
}

Tensor reshaped(const Tensor& self, SymIntArrayRef given, bool must_view) {
  TORCH_CHECK(std::ranges::count_if(given, is_inferred) <= 1,
              "reshape: only one size may be -1, but got ", given);
  RaggednessPtr holder; // see holder_of
  const SymShape resolved = with_second_ragged_size(self, given, holder);
  const SymIntArrayRef sizes = resolved;
  for (const SymInt& size : sizes) {
    TORCH_CHECK(is_ragged(size) || expect(size.sym_ge(-1)),
                "reshape: sizes must be -1 or more, but got ", sizes);
  }
  const ReplayViews replay;
  if (!is_jagged(self)) {
    TORCH_CHECK(!sizes.empty() && !is_ragged(sizes[0]) && any_ragged(sizes),
                "reshape: the batch size must come before any ragged size, but got ", sizes);
    const Groups to = named_target(sizes, self.sym_numel(), nullptr);
    return wrap_view({arranged(self, to), to.structure});
  }
  const Jagged x = unwrap_view(self);
  const bool infers = sizes.size() > 1 && std::ranges::any_of(sizes.slice(1), is_inferred) &&
                      (!known_equal(sizes[0], 1) || known_equal(x.batch(), 1));
  // The rows may happen to be as many as the sequences, or as all their heads.
  const auto counts_rows = [&] {
    return !known_equal(sizes[0], x.batch()) &&
           known_equal(sizes[0], x.raggedness().packed()->row_count()) &&
           !known_equal(sizes[0], x.batch() * groups_of(x).before());
  };
  if (sizes.empty() || is_ragged(sizes[0]) || (!any_ragged(sizes) && (!infers || counts_rows()))) {
    return to_dense(self, x, SymShape(sizes.begin(), sizes.end()));
  }
  const Groups from = groups_of(x);
  const Groups to = any_ragged(sizes) ? named_target(sizes, self.sym_numel(), &from)
                                      : inferred_target(sizes, from);
  const bool same_batch = to.raggedness().batch() == x.batch();
  if (same_batch && (to.structure.raggedness != x.structure.raggedness ||
                     !known_equal(from.before() * from.after(), to.before() * to.after()))) {
    const Tensor had = x.raggedness().lengths_to_check() * at::Scalar(from.before() * from.after());
    const Tensor wanted = to.raggedness().lengths_to_check() * at::Scalar(to.before() * to.after());
    require(had == wanted,
            "reshape: each sequence must keep its elements, but sequence {} has {0} and its new "
            "lengths make {1}",
            {had, wanted});
  }
  const bool same_cells =
      from.cells_in_order()
          ? to.cells_in_order()
          : to.structure.box && from.is_ascending() && from.gaps() == to.gaps() &&
                std::ranges::equal(to.structure.box->sides(), x.structure.box->sides(),
                                   [](const RaggednessPtr& a, const RaggednessPtr& b) {
                                     return a->known_same_lengths(*b);
                                   });
  if (same_batch && same_cells && from.before() == to.before() &&
      x.raggedness().has_holes() == to.raggedness().has_holes()) {
    const Tensor values =
        must_view ? x.values.view_symint(to.values) : x.values.reshape_symint(to.values);
    return must_view || shares_memory(values, x.values) ? view_of(self, {values, to.structure})
                                                        : wrap_view({values, to.structure});
  }
  const auto as_view = [&](const Tensor& copy) {
    return must_view || views_if_dense(self, copy)
               ? in_place_of_view(copy, self,
                                  [all = sizes.vec()](const Tensor& other) {
                                    return reshaped(other, all, false);
                                  })
               : copy;
  };
  if (same_batch && !x.raggedness().opaque() && x.batch() > 0 &&
      (from.has_gaps() || to.has_gaps())) {
    return as_view(reshaped_in_turn(self, to));
  }
  Groups packed{to.structure.packed(), to.values};
  packed.values[to.structure.dim - 1] = packed.raggedness().row_count();
  const Tensor values = arranged(elements(x), packed);
  return shares_memory(values, x.values) ? view_of(self, {values, packed.structure})
                                         : as_view(wrap({values, packed.structure}));
}

// The dim of the new sizes that has the batch's size, and as many elements before and after it as
// the batch dim has now. The reshape then stays within each sequence.
std::optional<BatchPosition> kept_position(const Tensor& self, SymIntArrayRef sizes) {
  const SymIntArrayRef own = self.sym_sizes();
  const int64_t dim = position_of(self).dim();
  const bool opaque = structure_of(self).raggedness->opaque();
  const auto holds_as_many = [&](SymIntArrayRef wanted, SymIntArrayRef had) {
    return std::ranges::any_of(wanted, is_inferred) || same_sizes(wanted, had) ||
           (any_ragged(wanted) == any_ragged(had) && !(opaque && any_ragged(had)) &&
            product(wanted) == product(had));
  };
  for (int64_t d = 0; d < std::ssize(sizes); ++d) {
    if ((is_inferred(sizes[d]) || is_number(sizes[d], own[dim])) &&
        holds_as_many(sizes.slice(0, d), own.slice(0, dim)) &&
        holds_as_many(sizes.slice(d + 1), own.slice(dim + 1))) {
      return BatchPosition::at(d);
    }
  }
  return std::nullopt;
}

// Whether the sizes are (1, B * heads, ...). Sequences of one length may instead be the heads of a
// batch of one.
bool folds_heads_after_one(SymIntArrayRef sizes) {
  const auto* ragged = std::ranges::find_if(sizes, is_ragged);
  if (ragged == sizes.end() || ragged < sizes.begin() + 2 || !is_one(sizes[0])) {
    return false;
  }
  const RaggednessPtr lengths = raggedness_of(*ragged);
  return !lengths->opaque() && lengths->facts().shortest != lengths->facts().longest &&
         sizes[1] > lengths->batch() && sizes[1] % lengths->batch() == 0;
}

Tensor reshaped_anywhere(const Tensor& self, SymIntArrayRef sizes, bool must_view);

// In view(1, B, j), the batch dim comes after the ones.
Tensor reshape_dense(const Tensor& dense, SymIntArrayRef sizes) {
  if (const Scope* scope = Scope::current()) {
    return (is_jagged(dense) ? dense : for_each_sequence(dense, scope->sym_batch()))
        .reshape_symint(sizes);
  }
  if (std::optional<Tensor> result = lists::reshaped(dense, sizes, false, reshaped_anywhere)) {
    return *std::move(result);
  }
  const auto* ragged = std::ranges::find_if(sizes, is_ragged);
  const auto* batch = std::ranges::find_if_not(sizes, is_one);
  if (batch == sizes.begin() || batch >= ragged || ragged == sizes.end() ||
      !(is_number(*batch, raggedness_of(*ragged)->batch()) || folds_heads_after_one(sizes))) {
    return reshaped(dense, sizes, false);
  }
  const BatchPosition position = BatchPosition::at(batch - sizes.begin());
  return with_batch_at(reshaped(dense, position.stored(sizes, *batch), false), position);
}

// The shape of the values, if these sizes keep a hidden tensor's one ragged dim, and the number of
// elements before it and after it.
std::optional<Groups> around_ragged_dim(const Tensor& self, SymIntArrayRef sizes) {
  const Groups from = groups_of({impl_of(self).values(), structure_of(self)});
  const auto* ragged = std::ranges::find_if(sizes, is_ragged);
  if (from.structure.box || from.structure.batch.is_uniform() || from.raggedness().opaque() ||
      std::ranges::count_if(sizes, is_ragged) > 1 ||
      std::ranges::count_if(sizes, is_inferred) > 1 ||
      (ragged != sizes.end() &&
       raggedness_of(*ragged, from.structure.raggedness) != from.structure.raggedness)) {
    return std::nullopt;
  }
  ragged = ragged != sizes.end() ? ragged : std::ranges::find_if(sizes, is_inferred);
  if (ragged == sizes.end() || from.before() * from.after() == 0) {
    return std::nullopt;
  }
  Groups to{from.structure, concat({}, sizes)};
  to.structure.dim = ragged - sizes.begin() + 1;
  to.values[to.structure.dim - 1] = from.raggedness().row_count();
  if (auto* open = std::ranges::find_if(to.values, is_inferred);
      open != to.values.end() && to.after() < 0) {
    *open = from.after() / -to.after();
  }
  return to.before() == from.before() && to.after() == from.after() ? std::optional(to)
                                                                    : std::nullopt;
}

Tensor reshaped_anywhere(const Tensor& self, SymIntArrayRef sizes, bool must_view) {
  if (!is_jagged(self) && Scope::current() != nullptr && !any_ragged(sizes)) {
    return self.reshape_symint(sizes);
  }
  if (!is_jagged(self)) {
    return reshape_dense(self, sizes);
  }
  // As in torch.nested, view(-1, -1, ...) keeps the batch and the dims up to the ragged one.
  if (const int64_t last = structure_of(self).dim;
      position_of(self).is_first() && !position_of(self).is_hidden() && last < std::ssize(sizes) &&
      (is_inferred(sizes[last]) || is_ragged(sizes[last])) &&
      std::ranges::any_of(sizes.slice(0, last + 1), is_inferred) &&
      std::ranges::count_if(sizes, is_inferred) > 1) {
    SymShape named(sizes.begin(), sizes.end());
    for (int64_t d = 0; d <= last; ++d) {
      named[d] = is_inferred(named[d]) ? self.sym_size(d) : named[d];
    }
    return reshaped_anywhere(self, named, must_view);
  }
  if (std::optional<Tensor> result = lists::reshaped(self, sizes, must_view, reshaped_anywhere)) {
    return *std::move(result);
  }
  if (const BatchPosition own = position_of(self); !own.is_hidden()) {
    const SymInt batch = self.sym_size(own.dim());
    // As in view(1, B, j). Sequences of one length may instead be the heads of a batch of one.
    const Raggedness& lengths = *structure_of(self).raggedness;
    const bool gains_ones = any_ragged(sizes) && is_number(sizes[0], 1) && !lengths.opaque() &&
                            lengths.facts().shortest != lengths.facts().longest;
    const auto kept = !own.is_first() || gains_ones ? kept_position(self, sizes) : std::nullopt;
    if (!kept && own.is_first() && folds_heads_after_one(sizes)) {
      const ReplayViews replay;
      return reshaped(self, sizes.slice(1), must_view).unsqueeze(0);
    }
    if (!kept) {
      const SymIntArrayRef leading = self.sym_sizes().slice(0, own.dim());
      // They do not change the order. A tracer cannot tell if ragged sizes would have kept the
      // batch.
      if (!own.is_first() && std::ranges::all_of(leading, is_one) &&
          !(lengths.opaque() && any_ragged(sizes))) {
        return reshaped_anywhere(batch_first(self), sizes, must_view);
      }
      TORCH_CHECK_NOT_IMPLEMENTED(own.is_first(), "reshape: a batch in dim ", own.dim(),
                                  " must stay a dim of its own, but got sizes ", sizes,
                                  " for shape ", self.sym_sizes(),
                                  ". Move the batch to dim 0 first");
      return reshaped(self, sizes, must_view);
    }
    SymShape stored = kept->stored(sizes, batch);
    stored[0] = batch;
    return with_batch_at(reshaped(batch_first(self), stored, must_view), *kept);
  }
  const ReplayViews replay;
  if (const std::optional<Groups> to = around_ragged_dim(self, sizes)) {
    const Tensor given = unwrap_view(self).values;
    const Tensor values =
        must_view ? given.view_symint(to->values) : given.reshape_symint(to->values);
    return shares_memory(values, given) ? view_of(self, {values, to->structure})
                                        : wrap({values, to->structure});
  }
  const Tensor x = batch_first(self);
  const SymShape all = concat({x.sym_size(0)}, sizes);
  const bool stays_dense = !is_jagged(x) && !any_ragged(all);
  const Tensor result = with_batch_at(
      stays_dense ? x.reshape_symint(all) : reshaped(x, all, must_view), BatchPosition::hidden());
  if (is_jagged(result) && !impl_of(result).origin() && !is_opaque(impl_of(self).values()) &&
      shares_memory(result, self)) {
    impl_of(result).set_origin(impl_of(self).origin());
  }
  return result;
}

template <bool kMustView>
Results reshape(Call& call) {
  return reshaped_anywhere(call.tensor(), call[1].toSymIntVector(), kMustView);
}

template <bool kMustView>
Results reshape_as(Call& call) {
  return reshaped_anywhere(call.tensor(), call.tensor(1).sym_sizes(), kMustView);
}

Results flatten(Call& call) {
  const Tensor self = call.tensor();
  const int64_t first = call.dim(self.dim(), "start_dim");
  const int64_t last = call.dim(self.dim(), "end_dim");
  TORCH_CHECK(first <= last, "flatten: start_dim must not come after end_dim, but got ", first,
              " and ", last);
  if (first == last) {
    return self.dim() == 0 ? self.unsqueeze(0) : self;
  }
  if (std::optional<Tensor> result = lists::flattened(self, first, last)) {
    return *std::move(result);
  }
  if (const BatchPosition position = position_of(self);
      !position.is_first() && !position.is_uniform() &&
      (position.dim() < first || position.dim() > last)) {
    const Tensor merged =
        batch_first(self).flatten(position.stored_dim(first), position.stored_dim(last));
    return with_batch_at(merged, position.after_insert(last, first - last));
  }
  const SymIntArrayRef sizes = self.sym_sizes();
  const SymIntArrayRef merged = sizes.slice(first, last - first + 1);
  const SymInt size = any_ragged(merged) ? -1 : product(merged);
  if (first > 0 && any_ragged(merged) && structure_of(self).box &&
      (any_ragged(sizes.slice(0, first)) || any_ragged(sizes.slice(last + 1)))) {
    const HeldSize both = ragged_product(merged);
    return self.reshape_symint(
        concat(concat(sizes.slice(0, first), {both.size}), sizes.slice(last + 1)));
  }
  return self.reshape_symint(concat(concat(sizes.slice(0, first), {size}), sizes.slice(last + 1)));
}

Results unflatten(Call& call) {
  const Tensor self = call.tensor();
  const int64_t dim = call.dim(self.dim());
  const std::vector<SymInt> parts = call["sizes"].toSymIntVector();
  const BatchPosition before = position_of(self);
  const BatchPosition after = before.after_insert(dim + 1, std::ssize(parts) - 1);
  const int64_t stored = before.stored_dim(dim);
  const auto split = [&](const Tensor& x, int64_t d) {
    return reshaped_anywhere(
        x, concat(concat(x.sym_sizes().slice(0, d), parts), x.sym_sizes().slice(d + 1)), false);
  };
  if (before.is_first() && dim == 0 && parts.size() == 2 && is_ragged(parts[1])) {
    Level level("unflatten", {1, raggedness_of(parts[1])}, self.dim() + 1);
    const SymInt rows = level.sizes(parts)[0];
    TORCH_CHECK(expect(rows.sym_eq(self.sym_size(0))), "unflatten: sizes ", SymIntArrayRef(parts),
                " make ", rows, " rows, but the batch has ", self.sym_size(0), " sequences");
    return batch_as_rows(self.unsqueeze(1), level.axis());
  }
  if (stored == 0) {
    return split(self, dim);
  }
  if (structure_of(self).is_ragged(stored)) {
    return with_batch_at(split(batch_first(self), stored), after);
  }
  const ReplayViews replay;
  const Jagged x = unwrap_view(self);
  Structure structure = x.structure.after_insert(stored, std::ssize(parts) - 1);
  structure.batch = after;
  return view_of(self, {x.values.unflatten_symint(stored - 1, parts), structure});
}

Results ravel(Call& call) {
  return call.tensor().reshape(-1);
}

constexpr Facts kViews{.handling = Handling::Layout, .flattens = true};
constexpr Facts kReshapes{
    .handling = Handling::Layout, .flattens = true, .views_if_dense = views_if_dense};

const RuleTable kRules("Reshaping", {
                                        {"view. _unsafe_view", reshape<true>, "KVV", kViews},
                                        {"reshape", reshape<false>, "KVV", kReshapes},
                                        {"view_as", reshape_as<true>, "KVV", kViews},
                                        {"reshape_as", reshape_as<false>, "KVV", kReshapes},
                                        {"flatten", flatten, "KVV", kReshapes},
                                        {"unflatten", unflatten, "KVV", kLayout},
                                        {"ravel", ravel, "V", kReshapes},
                                    });

} // namespace

// For a dense tensor and ragged sizes, which no rule gets to see.
TORCH_LIBRARY_FRAGMENT(jagged, m) {
  define_like_rule(m, "_reshape(Tensor(a) dense, SymInt[] sizes) -> Tensor(a)", reshape_dense);
}

} // namespace jagged
