#pragma once

#include <cstdint>

namespace jagged::kernels::cpu {

// Matrices that lie one after another, row by row. The offsets give their sizes and their starts.
struct Transposition {
  int64_t count;
  const int64_t *rows, *columns, *cells;
  int64_t bytes_of_cell;
  const void* from;
  void* to;
};

void transpose(const Transposition&);

} // namespace jagged::kernels::cpu
