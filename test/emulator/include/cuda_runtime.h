// As much of CUDA as the kernels use, so that their source compiles as C++ and runs on the host.
#pragma once

#include <bit>
#include <cstdint>
#include <functional>
#include <span>

// NOLINTBEGIN(bugprone-reserved-identifier): these are CUDA's names
#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static // one block runs at a time

struct dim3 {
  unsigned x;
  dim3(unsigned count = 1) : x(count) {} // NOLINT(google-explicit-constructor)
};

struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

extern dim3 threadIdx, blockIdx, gridDim;

namespace emulator {

// The words that the lanes of this warp give, once they all have.
std::span<const unsigned, 32> exchange(unsigned mask, unsigned word);
void run_grid(unsigned blocks, unsigned threads, const std::function<void()>& kernel);

// What the device reports, as in 90 for sm_90.
inline int capability = 0;

} // namespace emulator

void __syncthreads();

inline unsigned __shfl_sync(unsigned mask, unsigned word, int source) {
  return emulator::exchange(mask, word)[source % 32];
}

inline unsigned __ballot_sync(unsigned mask, bool holds) {
  unsigned all = 0;
  for (const unsigned bit : emulator::exchange(mask, holds ? 1U << threadIdx.x % 32 : 0)) {
    all |= bit;
  }
  return all;
}

inline int __popc(unsigned word) {
  return std::popcount(word);
}
// NOLINTEND(bugprone-reserved-identifier)

enum cudaError_t : uint8_t { cudaSuccess, cudaErrorInvalidConfiguration };
enum cudaDeviceAttr : uint8_t {
  cudaDevAttrComputeCapabilityMajor,
  cudaDevAttrComputeCapabilityMinor,
  cudaDevAttrMultiProcessorCount,
};
using cudaStream_t = void*;

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  cudaStream_t stream;
};

inline cudaError_t cudaGetDevice(int* device) {
  *device = 0;
  return cudaSuccess;
}

inline cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int) {
  *value = which == cudaDevAttrComputeCapabilityMajor   ? emulator::capability / 10
           : which == cudaDevAttrComputeCapabilityMinor ? emulator::capability % 10
                                                        : 1;
  return cudaSuccess;
}

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               const Arguments&... arguments) {
  const unsigned threads = config->blockDim.x;
  if (config->gridDim.x == 0 || threads == 0 || threads > 1024 || threads % 32 != 0) {
    return cudaErrorInvalidConfiguration;
  }
  emulator::run_grid(config->gridDim.x, threads, [&] { kernel(arguments...); });
  return cudaSuccess;
}
