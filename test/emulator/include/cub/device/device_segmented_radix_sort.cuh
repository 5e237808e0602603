// A stand-in with CUB's contract. CUB's own kernels are not emulated.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <numeric>
#include <vector>

namespace cub {

template <class T>
struct DoubleBuffer {
  T* current;
  T* alternate;

  DoubleBuffer(T* first, T* second) : current(first), alternate(second) {}
  T* Current() const { return current; }
};

struct DeviceSegmentedRadixSort {
  template <class Key, class Value>
  static cudaError_t SortPairs(void* workspace, size_t& bytes, DoubleBuffer<Key>& keys,
                               DoubleBuffer<Value>& values, int, int segments, const int* begins,
                               const int* ends, int, int, cudaStream_t) {
    if (workspace == nullptr) {
      bytes = 1;
      return cudaSuccess;
    }
    for (int i = 0; i < segments; ++i) {
      std::vector<int> order(ends[i] - begins[i]);
      std::iota(order.begin(), order.end(), begins[i]);
      std::ranges::stable_sort(order, {}, [&](int item) { return keys.current[item]; });
      for (int slot = begins[i]; const int item : order) {
        keys.alternate[slot] = keys.current[item];
        values.alternate[slot++] = values.current[item];
      }
    }
    std::swap(keys.current, keys.alternate);
    std::swap(values.current, values.alternate);
    return cudaSuccess;
  }
};

} // namespace cub
