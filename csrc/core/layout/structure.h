#pragma once

#include "core/layout/batch_position.h"
#include "core/layout/box.h"

namespace jagged {

constexpr size_t kMostRaggedDims = 32;
void check_ragged_count(std::string_view op, size_t count);

// One ragged dim.
struct Axis {
  int64_t dim;
  RaggednessPtr lengths;
};
using Axes = c10::SmallVector<Axis, 3>;

// A structure without its lengths, as graphs and files state it.
struct Form {
  Dims dims;         // the ragged ones, from the outermost in storage to the innermost
  int64_t depth = 0; // how many of them are outer levels
  BatchPosition batch;
};

// How the dims of a jagged tensor map to its values. All dims here are stored dims, which count the
// batch as 0, and stored dim d is dim d - 1 of the values. One ragged dim, `dim`, holds all the
// cells in the values, and the others have size 1 there.
//
// Several ragged dims with a length for each sequence make a box. A list of lists has outer levels
// too. The rows of each level are the sequences of what lies within it, so `raggedness` and `box`
// then have a sequence for each row of the last level.
struct Structure {
  RaggednessPtr raggedness; // divides the values along `dim`
  int64_t dim = 1;
  BoxPtr box;                              // null for a single side
  c10::SmallVector<int64_t, 2> minor_dims; // of the sides after the first
  BatchPosition batch;
  std::vector<Axis> outer; // from the outermost on. They are packed, and the batch is first.

  // These have no outer levels. The dims and the axes come in the order of storage.
  static Structure of(const BoxPtr& box, at::IntArrayRef dims, BatchPosition batch = {});
  static Structure of(const Axes& axes, BatchPosition batch = {},
                      std::optional<SymInt> cells = std::nullopt);
  // The reverse of form() and tensors(), for values that have `rows` cells. It checks nothing.
  static Structure from(const Form& form, at::TensorList tensors, const SymInt& rows);

  bool has_levels() const { return !outer.empty(); }
  bool has_one_ragged_dim() const { return !box && outer.empty(); }
  // The outermost ragged dim in storage, and the innermost.
  Axis first() const {
    return has_levels() ? outer[0] : Axis{dim, box ? box->side(0) : raggedness};
  }
  int64_t last_dim() const { return box ? minor_dims.back() : dim; }
  SymInt batch_size() const { return (has_levels() ? outer[0].lengths : raggedness)->batch(); }

  // All ragged dims, in the order of storage, or ascending.
  Axes axes() const;
  Dims stored_order() const;
  Dims ragged_dims() const;
  bool is_ragged(int64_t d) const {
    return d == dim || std::ranges::count(minor_dims, d) > 0 ||
           std::ranges::count(outer, d, &Axis::dim) > 0;
  }
  // The lengths along a ragged dim.
  const RaggednessPtr& along(int64_t d) const;
  // How the cells divide into the batch's sequences, without holes.
  RaggednessPtr cells() const;

  // Whether the last `count` of the `rank` shown dims are all regular: neither ragged nor the
  // batch.
  bool ends_in_regular(int64_t count, int64_t rank) const {
    for (int64_t d = rank - count; d < rank; ++d) {
      if (d < 0 || batch.is_at(d) || is_ragged(batch.stored_dim(d))) {
        return false;
      }
    }
    return true;
  }

  // With `dim` as the only side.
  Structure with(RaggednessPtr other) const;
  Structure packed() const { return raggedness->has_holes() ? with(raggedness->packed()) : *this; }
  // A box without its last side.
  Structure leading() const;

  // The rows of the first ragged dim as a batch. Another ragged dim must be left.
  Structure without_first() const;
  // The reverse. It gives a box if every side repeats one length for all the rows of a sequence.
  Structure within(const Axis& level) const;

  // After the dims have moved: new_dim(d) is where dim d went.
  template <class F>
  Structure moved(const F& new_dim) const {
    Structure result = *this;
    result.dim = new_dim(dim);
    std::ranges::transform(minor_dims, result.minor_dims.begin(), new_dim);
    for (Axis& level : result.outer) {
      level.dim = new_dim(level.dim);
    }
    return result;
  }

  Structure after_insert(int64_t at, int64_t count = 1) const {
    return moved([&](int64_t d) { return d >= at ? d + count : d; });
  }

  Structure after_remove(at::IntArrayRef dims) const {
    return moved([&](int64_t d) {
      return d - std::ranges::count_if(dims, [&](int64_t gone) { return gone < d; });
    });
  }

  // The same structure, with the raggedness r of each ragged dim replaced by change(r).
  Structure map(c10::function_ref<RaggednessPtr(const RaggednessPtr&)> change) const;

  // Whether the batch is first, and each outer level is shown before what lies within it.
  bool are_levels_in_order() const;

  Form form() const { return {stored_order(), std::ssize(outer), batch}; }
  // The offsets of each ragged dim, in the order of storage. If there are holes, the lengths
  // follow, and a slice then repeats its offsets.
  std::vector<Tensor> tensors() const;
};

} // namespace jagged
