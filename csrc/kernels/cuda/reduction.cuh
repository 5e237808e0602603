// The one kernel behind every op that needs a total of each sequence.
//
// An Op has a `monoid`, read(cell, position), which gives a state, and finish(total, tile). With
// kWritesRows, finish runs on every chunk of the sequence, and otherwise on one.
#pragma once

#include "kernels/cuda/monoids.cuh"
#include "kernels/cuda/tiles.cuh"

namespace jagged::kernels::cuda {

template <class Op>
using StateOf = typename decltype(Op::monoid)::State;

template <class Op>
__global__ void __launch_bounds__(kThreads, 2)
    reduction_kernel(Tiles tiles, Op op, Pass pass, StateOf<Op>* partials) {
  using State = StateOf<Op>;
  const auto merge = [&](const State& a, const State& b) { return op.monoid.merge(a, b); };
  tiles.each([&](const Tile& tile) {
    const Chunk& chunk = tile.chunk;
    if (pass != Pass::Chunks && (chunk.count == 1 || (pass == Pass::Merge && chunk.index > 0))) {
      return;
    }
    State total = op.monoid.identity();
    if (pass == Pass::Chunks) {
      tile.share(chunk.part, [&](int64_t i) { total = merge(total, op.read(tile.cell(i), i)); });
    } else if (pass == Pass::Merge) {
      tile.share({0, chunk.count},
                 [&](int64_t i) { total = merge(total, partials[tile.partial(i)]); });
    } else if (tile.has_column()) {
      total = partials[tile.partial(0)];
    }
    if (pass != Pass::Apply) {
      total = merge_lanes(total, tile.column_lanes, merge);
    }
    if (chunk.count == 1 || pass == (Op::kWritesRows ? Pass::Apply : Pass::Merge)) {
      op.finish(total, tile);
    } else if (tile.leads()) {
      partials[tile.partial(chunk.index)] = total;
    }
  });
}

template <class Op>
void run_reduction(const Tiles& tiles, const Op& op) {
  const Scratch<StateOf<Op>> partials(tiles.partials());
  launch(reduction_kernel<Op>, tiles.blocks(), tiles, op, Pass::Chunks, partials.data());
  if (tiles.split()) {
    launch(reduction_kernel<Op>, tiles.blocks(), tiles, op, Pass::Merge, partials.data());
  }
  if (tiles.split() && Op::kWritesRows) {
    launch(reduction_kernel<Op>, tiles.blocks(), tiles, op, Pass::Apply, partials.data());
  }
}

} // namespace jagged::kernels::cuda
