// Writing into jagged tensors, also through copies such as x[:, ::2] and x[:, 0], which dense code
// expects to be views.
#pragma once

#include "core/tensor/wrap.h"

namespace jagged {

// Gives `body` the real rows of `target` to change in place. Holes stay as they are.
void write_into(const Tensor& target, c10::function_ref<void(const Jagged&)> body);

// select(x) = value, for any function that picks elements of x, even one that copies them.
using Selector = std::function<Tensor(const Tensor&)>;
void assign(const Tensor& x, const Selector& select, const Tensor& value, bool accumulate = false);
// x.select(dim, index) = value on the ragged dim, at the cost of those rows alone, as for a step of
// decoding. If the case needs the general assign(), it does nothing and returns false.
bool assign_position(const Tensor& x, int64_t dim, int64_t index, const Tensor& value);

// `copy` is select(x), where dense code would get a view. Writes to the result are passed on to x,
// by `put` if that is given and returns true. The copy may be dense.
using Putter = std::function<bool(const Tensor& x, const Tensor& value)>;
Tensor in_place_of_view(const Tensor& copy, const Tensor& x, Selector select, Putter put = {});
// Before and after a write to a dense x of that kind.
void require_writable(const Tensor& x);
void pass_on_write(const Tensor& x);
// The tensor that x stands for a view of. It is undefined if there is none.
Tensor original_of(const Tensor& x);
// The same, or else x.
Tensor behind(const Tensor& x);
// Whether such a copy is known to hold what its original holds now. It compares the elements.
bool is_up_to_date(const Tensor& copy);
// Marks a copy whose writes cannot be passed on, and so raise.
Tensor read_only(const Tensor& copy, const char* made_by);
// Whether it is such a copy that does not yet know what it was made from.
bool lacks_original(const Tensor& copy);

} // namespace jagged
