// Launching kernels, and choosing their types.
#pragma once

#include "kernels/cuda/kernels.h"
#include "kernels/cuda/runtime.h"
#include "kernels/dtypes.h"

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <algorithm>
#include <initializer_list>

namespace jagged::kernels::cuda {

constexpr int kWarp = 32;
constexpr int kThreads = 256;
constexpr int kWarps = kThreads / kWarp;

using Types = Dispatch<__nv_bfloat16, __half>;

// The grid may be smaller than `blocks`, so kernels stride over their tasks.
template <class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), int64_t blocks, const Arguments&... arguments) {
  if (blocks == 0) {
    return;
  }
  int device = 0;
  int processors = 0;
  check(cudaGetDevice(&device));
  check(cudaDeviceGetAttribute(&processors, cudaDevAttrMultiProcessorCount, device));
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(static_cast<unsigned>(std::min(blocks, int64_t{64} * processors)));
  config.blockDim = dim3(kThreads);
  config.stream = current_stream();
  check(cudaLaunchKernelEx(&config, kernel, arguments...));
}

// Calls body(task) for each task, with one thread or one whole warp.
template <int kTeam, class Body>
__device__ __forceinline__ void for_each_task(int64_t tasks, const Body& body) {
  constexpr int64_t kTeams = kThreads / kTeam;
  for (int64_t task = blockIdx.x * kTeams + threadIdx.x / kTeam; task < tasks;
       task += gridDim.x * kTeams) {
    body(task);
  }
}

template <class T>
class Scratch {
 public:
  explicit Scratch(int64_t count) : memory_(count > 0 ? allocate(count * sizeof(T)) : nullptr) {}
  T* data() const { return static_cast<T*>(memory_.get()); }

 private:
  std::shared_ptr<void> memory_;
};

// V adjacent elements, moved by one instruction.
template <class T, int V>
struct alignas(sizeof(T) * V) Pack {
  T items[V];

  __device__ Acc<T> operator[](int i) const { return static_cast<Acc<T>>(items[i]); }

  template <class F>
  __device__ static Pack of(const F& f) {
    Pack result;
#pragma unroll
    for (int i = 0; i < V; ++i) {
      result.items[i] = static_cast<T>(f(i));
    }
    return result;
  }
};

template <class T, int V>
const Pack<T, V>* packs(const void* data) {
  return static_cast<const Pack<T, V>*>(data);
}

template <class T, int V>
Pack<T, V>* packs(void* data) {
  return static_cast<Pack<T, V>*>(data);
}

// The largest power of two, up to 16, that divides the size of a row and all the addresses.
inline int alignment(int64_t row_bytes, std::initializer_list<const void*> pointers) {
  auto bits = static_cast<uintptr_t>(row_bytes) | 16;
  for (const void* pointer : pointers) {
    bits |= reinterpret_cast<uintptr_t>(pointer);
  }
  return static_cast<int>(bits & -bits);
}

// Calls body.operator()<T, V>(), with packs of 16 bytes where the rows allow and else of one
// element.
template <bool kIntegers = false, class Body>
void with_packs(const Rows& rows, std::initializer_list<const void*> pointers, const Body& body) {
  const auto choose = [&]<class T>() {
    if (alignment(rows.width * sizeof(T), pointers) == 16) {
      body.template operator()<T, 16 / sizeof(T)>();
    } else {
      body.template operator()<T, 1>();
    }
  };
  if constexpr (kIntegers) {
    Types::any(rows.dtype, choose);
  } else {
    Types::floating(rows.dtype, choose);
  }
}

} // namespace jagged::kernels::cuda
