// The work of one warp in a reduction or a scan: a cache line's worth of the columns of a chunk.
//
// A cell is a pack of adjacent elements. Lanes lie across the columns, and those left over go down
// the rows, so narrow rows are read as densely as wide ones.
#pragma once

#include "kernels/cuda/chunks.cuh"

#include <cmath>

namespace jagged::kernels::cuda {

// What one lane sees of a tile.
struct Tile {
  Chunk chunk;
  int64_t columns, column;
  int column_lanes, row_lanes, row_lane;

  __device__ bool has_column() const { return column < columns; }
  // One lane for each column.
  __device__ bool leads() const { return has_column() && row_lane == 0; }

  // Indices into arrays with a row for each row, for each sequence, or for each partial result.
  __device__ int64_t cell(int64_t position) const {
    return (chunk.whole.begin + position) * columns + column;
  }
  __device__ int64_t sequence_cell() const { return chunk.sequence * columns + column; }
  __device__ int64_t partial(int64_t index) const {
    return (chunk.first_partial + index) * columns + column;
  }

  // Calls body(i) on this lane's share of the range.
  template <class Body>
  __device__ __forceinline__ void share(Range range, const Body& body) const {
    int64_t i = has_column() ? range.begin + row_lane : range.end;
#pragma unroll 1
    for (; i + row_lanes < range.end; i += int64_t{2} * row_lanes) { // two loads in flight
      body(i);
      body(i + row_lanes);
    }
    if (i < range.end) {
      body(i);
    }
  }

  template <class Body>
  __device__ __forceinline__ void each_cell(const Body& body) const {
    share(chunk.part, [&](int64_t position) { body(cell(position)); });
  }
};

class Tiles {
 public:
  template <class T, int V>
  static Tiles by_column(const Rows& rows) {
    const auto lanes = std::bit_ceil(static_cast<uint64_t>(rows.width / V));
    return {rows, rows.width / V, 1,
            static_cast<int>(std::min<uint64_t>({lanes, kWarp, 128 / sizeof(Pack<T, V>)}))};
  }

  // All the cells of a sequence form one column.
  template <int V>
  static Tiles by_sequence(const Rows& rows) {
    return {rows, 1, rows.width / V, 1};
  }

  bool split() const { return chunks_.split(); }
  int64_t partials() const { return chunks_.partials() * columns_; }
  int64_t blocks() const { return ceil_div(chunks_.slots() * across_, kWarps); }

  template <class Body>
  __device__ __forceinline__ void each(const Body& body) const {
    for_each_task<kWarp>(chunks_.slots() * across_, [&](int64_t task) {
      const Chunk chunk = chunks_[task / across_];
      if (chunk.exists()) {
        body(Tile{chunk, columns_, task % across_ * lanes_ + lane() % lanes_, lanes_,
                  kWarp / lanes_, lane() / lanes_});
      }
    });
  }

 private:
  // One warp merges the chunks of a sequence, so there are never more of them than rows in one.
  Tiles(const Rows& rows, int64_t columns, int64_t scale, int lanes)
      : chunks_(rows,
                std::max<int64_t>(64 * kWarp / lanes, std::llround(std::sqrt(rows.total * scale))),
                scale),
        columns_(columns),
        across_(ceil_div(columns, lanes)),
        lanes_(lanes) {}

  Chunks chunks_;
  int64_t columns_, across_;
  int lanes_;
};

// Applies a monoid on one column to each column of a cell.
template <class Monoid, int V>
struct Each {
  struct State {
    typename Monoid::State columns[V];
  };
  Monoid monoid;

  template <class F>
  __device__ static State of(const F& f) {
    State state;
#pragma unroll
    for (int i = 0; i < V; ++i) {
      state.columns[i] = f(i);
    }
    return state;
  }
  __device__ State identity() const {
    return of([&](int) { return monoid.identity(); });
  }
  __device__ State merge(const State& a, const State& b) const {
    return of([&](int i) { return monoid.merge(a.columns[i], b.columns[i]); });
  }
};

} // namespace jagged::kernels::cuda
