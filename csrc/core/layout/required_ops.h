// The ops that the layout itself is built on: checks of offsets, and copies of rows.
//
// They are declared here and implemented for each backend in ops/jagged, so the core includes
// nothing from that layer. No other primitive belongs here.
#pragma once

#include "core/op_handle.h"

namespace jagged::prim {

// A validated int64 copy of the offsets.
inline constinit const Primitive<Tensor(In offsets, const OptionalTensor& lengths, SymInt rows,
                                        std::string op)>
    checked_offsets{"_checked_offsets"};
// The offsets, in a flattened padded batch, of a window of each sequence.
inline constinit const Primitive<Tensor(In starts, In lengths, SymInt width)> window_offsets{
    "_window_offsets"};
// See require() in offsets.h.
inline constinit const Primitive<Tensor(In holds, at::TensorList facts, std::string message,
                                        bool index_error)>
    check{"_check"};

// (batch, ...) -> (rows, ...): each row of sequence i is row i of `dense`.
inline constinit const Primitive<Tensor(In dense, In offsets, SymInt rows)> broadcast{"broadcast"};

// Sequence i of the result is read from row starts[i] of `source` on. `ordered` says that the
// ranges ascend and do not overlap.
inline constinit const Primitive<Tensor(In source, In starts, In offsets, SymInt rows,
                                        bool ordered)>
    take_ranges{"_take_ranges"};
// The transpose of take_ranges: overlapping ranges add up, and rows outside all ranges are `fill`.
inline constinit const Primitive<Tensor(In values, In starts, In offsets, SymInt rows,
                                        const at::Scalar& fill, bool ordered)>
    put_ranges{"_put_ranges"};

// The cells of matrices that lie row by row, now column by column. The offsets divide all the rows
// and all the columns. It is only for the CPU.
inline constinit const Primitive<Tensor(In values, In a_offsets, In b_offsets, SymInt a_rows,
                                        SymInt b_rows)>
    transposed_cells{"_transposed_cells"};

} // namespace jagged::prim
