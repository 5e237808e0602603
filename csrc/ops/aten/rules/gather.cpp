// gather and scatter. Along a ragged dim, the index has lengths of its own, and any operand may be
// dense.
#include "core/layout/required_ops.h"
#include "ops/aten/helpers/along.h"
#include "ops/aten/helpers/broadcast.h"
#include "ops/aten/helpers/expand.h"
#include "ops/aten/helpers/select_sequences.h"
#include "ops/aten/lists/rules.h"

namespace jagged {
namespace {

class Operands {
 public:
  explicit Operands(Call& call)
      : op_(call.name()),
        self_(call.tensor()),
        index_(call.tensor("index")),
        dim_(call.dim(self_.dim())) {
    call.for_each_tensor([&](const Tensor& tensor) {
      TORCH_CHECK(tensor.dim() == self_.dim(), op_, ": all operands must have ", self_.dim(),
                  " dims, but got shape ", tensor.sym_sizes());
      if (is_jagged(tensor)) {
        batch_ = tensor.sym_size(0);
        along_ragged_ = along_ragged_ || structure_of(tensor).is_ragged(dim_);
      }
    });
    if (dim_ == 0) {
      refuse_dim(call, "batch dim");
    }
  }

  bool along_ragged() const { return along_ragged_; }
  int64_t dim() const { return dim_; }

  Along along(const Tensor& operand) const {
    const Jagged x = make_ragged(op_, operand, dim_, batch_);
    Dims order = x.structure.ragged_dims();
    std::ranges::stable_partition(order, [&](int64_t d) { return d != dim_; });
    return {x.in_order(order), dim_};
  }

  // The index, as rows of all of `source`.
  Tensor row_numbers(const Along& source, const Along& index) const {
    TORCH_CHECK(expect(source.lengths()->batch().sym_eq(index.lengths()->batch())) &&
                    source.structure().stored_order() == index.structure().stored_order(),
                op_, ": the index must have the batch and other ragged dims of shape ",
                self_.sym_sizes(), ", but has shape ", index_.sym_sizes());
    source.require_same_segments(op_, index);
    const auto for_each_row = [&](const Tensor& vector) {
      return as_column(index.segments().spread(vector), index.rows().dim());
    };
    return checked_index(op_, "a sequence", index.rows(), for_each_row(source.segments().lengths()),
                         false) +
           for_each_row(source.segments().starts());
  }

  // Rows shaped as `operand` was given: dense along the dim if it was.
  Tensor shaped_as(const Tensor& operand, const Along& along, const Tensor& rows) const {
    const bool ragged = is_jagged(operand) && structure_of(operand).is_ragged(dim_);
    return ragged ? along.wrap(rows)
                  : make_regular(unwrap(along.wrap(rows)), dim_, operand.sym_size(dim_));
  }

 private:
  std::string_view op_;
  Tensor self_, index_;
  int64_t dim_;
  SymInt batch_;
  bool along_ragged_ = false;
};

// The ragged dims are only carried along, so they must agree.
Results along_regular(Call& call, int64_t dim) {
  const Tensor model = is_jagged(call.tensor("index")) ? call.tensor("index") : call.tensor();
  TORCH_CHECK(is_jagged(model), call.name(),
              ": with a jagged source, the input or the index must be jagged, but both are dense");
  const Structure structure = structure_of(model).packed();
  call.map_tensors([&](const Tensor& operand) {
    return values_as(call.name(),
                     make_ragged(call.name(), operand, structure.dim, model.sym_size(0)),
                     structure);
  });
  call["dim"] = dim - 1;
  return wrap({call.finish().tensor(), structure});
}

Results gather(Call& call) {
  const Operands operands(call);
  if (!operands.along_ragged()) {
    return along_regular(call, operands.dim());
  }
  const Along source = operands.along(call.tensor());
  const Along index = operands.along(call.tensor("index"));
  return operands.shaped_as(call.tensor("index"), index,
                            source.rows().gather(0, operands.row_numbers(source, index)));
}

Results scatter(Call& call) {
  const Operands operands(call);
  if (!operands.along_ragged()) {
    return along_regular(call, operands.dim());
  }
  const Tensor self = call.tensor();
  const Along target = operands.along(self);
  const Along index = operands.along(call.tensor("index"));
  if (Tensor source = call.tensor("src"); source.defined()) {
    // A source may be longer than its index.
    const Along given = operands.along(source);
    const bool same = given.lengths()->known_same_lengths(*index.lengths());
    if (!same) {
      const Tensor& had = given.lengths()->lengths_to_check();
      const Tensor& needed = index.lengths()->lengths_to_check();
      require(had >= needed,
              c10::str(call.name(),
                       ": the source must be as long as the index, but their lengths are {0} and "
                       "{1} in sequence {}"),
              {had, needed});
    }
    call["src"] = same ? given.rows()
                       : prim::take_ranges(given.rows(), given.segments().starts(), index.offsets(),
                                           index.segments().row_count(), true);
  }
  call["index"] = operands.row_numbers(target, index);
  call["dim"] = 0;
  return operands.shaped_as(self, target, call.on(target.rows()).tensor());
}

Results take_along_dim(Call& call) {
  TORCH_CHECK_NOT_IMPLEMENTED(!call["dim"].isNone(),
                              "take_along_dim: a jagged tensor needs a dim, but got None");
  const Tensor self = call.tensor();
  const Tensor index = call.tensor(1);
  TORCH_CHECK(self.dim() == index.dim(), "take_along_dim: the index must have ", self.dim(),
              " dims, but has shape ", index.sym_sizes());
  const int64_t dim = call.dim(self.dim());
  const auto stretched = [&](const Tensor& tensor, const Tensor& other) {
    SymShape sizes(tensor.dim(), SymInt(-1));
    for (int64_t d = 0; d < tensor.dim(); ++d) {
      sizes[d] = d != dim && !is_ragged(tensor.sym_size(d)) && known_equal(tensor.sym_size(d), 1)
                     ? other.sym_size(d)
                     : tensor.sym_size(d);
    }
    return expand_to(tensor, sizes, kFirst);
  };
  const Tensor source = stretched(self, index);
  Tensor places = stretched(index, self);
  if (const SymInt size = source.sym_size(dim); dim > 0) { // A negative index counts from the end.
    const Tensor sizes = is_ragged(size) ? as_column(values_of(size), self.dim()).to(self.device())
                                         : at::scalar_tensor(at::Scalar(size), at::kLong);
    places = places + (places < 0) * sizes;
  }
  return source.gather(dim, places);
}

// The gradient of max.dim and its kin, as torch.nested offers it.
Results selection_backward(Call& call) {
  const std::vector<SymInt> sizes = call["sizes"].toSymIntVector();
  const int64_t dim = call.dim(std::ssize(sizes));
  const auto kept = [&](const Tensor& tensor) {
    return call["keepdim"].toBool() ? tensor : tensor.unsqueeze(dim);
  };
  return call.tensor().new_zeros_symint(sizes).scatter(dim, kept(call.tensor("indices")),
                                                       kept(call.tensor()));
}

const RuleTable kRules("Indexing",
                       {
                           {"gather", gather, "-DD", kAlongDim},
                           {"scatter scatter_add scatter_reduce", scatter, "-DD", kAlongDim},
                           {"take_along_dim", take_along_dim, "-DD", kAlongDim.with(lists::pick)},
                           {"value_selecting_reduction_backward", selection_backward, "C",
                            kAcrossBatch},
                       });

} // namespace
} // namespace jagged
