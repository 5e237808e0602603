// Host copies of vectors that live on a device, so that each is read from there once at most.
//
// The copy hangs on the tensor itself. So it follows offsets through the dispatcher, saved
// variables and compiled graphs.
#pragma once

#include "core/symbolic.h"

namespace jagged {

// The same vector, able to keep a host copy. Nobody may change it from here on.
Tensor mirrored(const Tensor& vector);

// A host vector on `device`, mirrored, without waiting for that device.
Tensor upload(const Tensor& host_vector, at::Device device);

// Contiguous int64 on the CPU; the same tensor if it is that already.
Tensor on_host(const Tensor& vector);

// The same if it needs no wait for a device, and otherwise undefined.
Tensor known_on_host(const Tensor& vector);

// f(vector), a new int64 vector. If the host has a copy it is computed there, and so has one too.
Tensor derived(const Tensor& vector, c10::function_ref<Tensor(const Tensor&)> f);

// Whether a dispatch mode, such as a tracer's, would see ops on host vectors.
bool is_watched();

} // namespace jagged
