// Keeps the copies that stand for views in step with their originals. write.h has the other way.
#pragma once

#include "ops/aten/engine/write.h"

namespace jagged {

// Before a read: if x is such a copy or a view of one, it takes what was written to the original.
// Rules and scopes get operands that are up to date, so there it does nothing.
enum class Reading : uint8_t {
  Nothing, // for an op that only makes views, which follow the original by themselves
  Own,     // the elements that x shows
  All,     // those of the whole copy, as before a write
};
void bring_up_to_date(const Tensor& x, Reading reading = Reading::Own);
// After the op that made this copy, and has let go of x: it saves the first read a comparison.
void note_as_fresh(const Tensor& copy, const Tensor& x);

// Gives a read-only copy that lacks its original one: x. `select` repeats the user's call on x.
void follow(const Tensor& copy, const Tensor& x, Selector select);
// For a read-only copy that nothing can make again: it raises on a read once x has changed.
Tensor unless_changed(const Tensor& copy, const Tensor& x, const char* made_by);
// If the copy follows `alias`, which is a dense copy without its marks, it follows that copy.
void follow_marks(const Tensor& copy, const Tensor& alias, const OriginPtr& origin_of_alias);

} // namespace jagged
