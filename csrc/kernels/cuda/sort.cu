// Sorting each column of each sequence, as one segment of CUB's.
//
// The radix sort is stable, and unlike cub::DeviceSegmentedSort it never waits for the device.
#include "kernels/cuda/tiles.cuh"
#include "kernels/sort_key.h"

#include <cub/device/device_segmented_radix_sort.cuh>

namespace jagged::kernels::cuda {
namespace {

// CUB's items lie column after column. It counts them in 32 bits; see sort_fits().
__device__ int64_t item(const Tile& tile, int64_t rows, int64_t position) {
  return tile.column * rows + tile.chunk.whole.begin + position;
}

template <class T>
__global__ void __launch_bounds__(kThreads) keys_kernel(Tiles tiles, int64_t rows, bool descending,
                                                        const T* x, SortKey<T>* keys, int* order) {
  tiles.each([&](const Tile& tile) {
    tile.share(tile.chunk.part, [&](int64_t i) {
      keys[item(tile, rows, i)] = sort_key(x[tile.cell(i)], descending);
      order[item(tile, rows, i)] = static_cast<int>(i);
    });
  });
}

__global__ void __launch_bounds__(kThreads) bounds_kernel(Rows rows, int* begins, int* ends) {
  for_each_task<1>(rows.batch * rows.width, [&](int64_t segment) {
    const Range range = rows_of(rows.offsets, rows.total, segment % rows.batch);
    const int64_t base = segment / rows.batch * rows.total;
    begins[segment] = static_cast<int>(base + range.begin);
    ends[segment] = static_cast<int>(base + range.end);
  });
}

__global__ void __launch_bounds__(kThreads)
    order_kernel(Tiles tiles, int64_t rows, int64_t keep, const int* sorted, int64_t* positions) {
  tiles.each([&](const Tile& tile) {
    const Chunk& chunk = tile.chunk;
    const Range kept{chunk.part.begin, keep < 0 ? chunk.part.end : std::min(chunk.part.end, keep)};
    const int64_t first = keep < 0 ? chunk.whole.begin : chunk.sequence * keep;
    tile.share(kept, [&](int64_t i) {
      positions[(first + i) * tile.columns + tile.column] = sorted[item(tile, rows, i)];
    });
  });
}

} // namespace

void argsort(const Rows& rows, bool descending, int64_t keep, const void* x, int64_t* positions) {
  const int64_t items = rows.total * rows.width;
  const int64_t count = rows.batch * rows.width;
  const Scratch<int> order(2 * items);
  const Scratch<int> bounds(2 * count);
  int* const ends = bounds.data() + count;
  launch(bounds_kernel, ceil_div(count, kThreads), rows, bounds.data(), ends);
  Types::any(rows.dtype, [&]<class T>() {
    using Key = SortKey<T>;
    const Tiles tiles = Tiles::by_column<T, 1>(rows);
    const Scratch<Key> keys(2 * items);
    launch(keys_kernel<T>, tiles.blocks(), tiles, rows.total, descending, static_cast<const T*>(x),
           keys.data(), order.data());
    cub::DoubleBuffer<Key> key_buffers(keys.data(), keys.data() + items);
    cub::DoubleBuffer<int> order_buffers(order.data(), order.data() + items);
    size_t bytes = 0;
    const auto sort = [&](void* workspace) {
      check(cub::DeviceSegmentedRadixSort::SortPairs(
          workspace, bytes, key_buffers, order_buffers, static_cast<int>(items),
          static_cast<int>(count), bounds.data(), ends, 0, 8 * sizeof(Key), current_stream()));
    };
    sort(nullptr); // only sets `bytes`
    sort(allocate(std::max<size_t>(bytes, 1)).get());
    launch(order_kernel, tiles.blocks(), tiles, rows.total, keep, order_buffers.Current(),
           positions);
  });
}

} // namespace jagged::kernels::cuda
