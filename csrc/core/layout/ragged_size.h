// The ragged size: the SymInt in a jagged tensor's shape, which stands for each sequence's length.
#pragma once

#include "core/layout/arithmetic.h"
#include "core/layout/raggedness.h"

namespace jagged {

SymInt ragged_size(const RaggednessPtr& raggedness);
SymInt ragged_stride(const RaggednessPtr& raggedness, const SymInt& row_stride);

bool is_ragged(const SymInt& size);
bool any_ragged(SymIntArrayRef sizes);
bool same_sizes(SymIntArrayRef a, SymIntArrayRef b);
// Whether a size is regular and known to be this number. It is false for a ragged size, even if
// every length is that number.
inline bool is_number(const SymInt& size, const SymInt& number) {
  return !is_ragged(size) && known_equal(size, number);
}

// The value of a ragged size for each sequence, which arithmetic may have made negative.
Tensor values_of(const SymInt& size);
// values_of() for a ragged size. A regular size is repeated for each element of `like`.
Tensor values_or_number(const SymInt& size, const Tensor& like);

// The reverse of values_of.
SymInt size_with_values(const Tensor& values, const RaggednessPtr& groups = nullptr);
// If it is the size of the inner lists of a list of lists, the level that holds them.
RaggednessPtr groups_of(const SymInt& size);

// Integer arithmetic where one side is ragged. A tracer's symbol for a ragged size supports no
// arithmetic, so the result is a new symbol, whose lengths the graph computes. (n * j) / j is a
// plain n again.
struct HeldSize {
  SymInt size;
  RaggednessPtr holder; // see holder_of
};
HeldSize combine_sizes(const SymInt& a, Arithmetic op, const SymInt& b);
// product(), for sizes that may be ragged.
HeldSize ragged_product(SymIntArrayRef sizes);

// The raggedness behind a tracer's symbol. Keep the pointer while the symbol is in use: the symbol
// alone does not keep its raggedness alive.
RaggednessPtr holder_of(const SymInt& size);

// The raggedness that has this size. `candidate` is tried first, which spares a tracer the search.
RaggednessPtr raggedness_of(const SymInt& size, const RaggednessPtr& candidate = nullptr);

// For a size n * j: j's raggedness, and n.
std::pair<RaggednessPtr, SymInt> factor_ragged(const SymInt& size);

} // namespace jagged
