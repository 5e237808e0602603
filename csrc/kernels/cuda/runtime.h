// What the CUDA kernels need from the program that they are linked into.
#pragma once

#include <cuda_runtime.h>

#include <cstddef>
#include <memory>

namespace jagged::kernels::cuda {

cudaStream_t current_stream();

// Device memory. It may be released as soon as the kernels that use it are queued on that stream.
std::shared_ptr<void> allocate(size_t bytes);

// Throws, unless the status is success.
void check(cudaError_t status);

} // namespace jagged::kernels::cuda
