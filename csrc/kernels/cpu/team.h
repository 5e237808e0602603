// Keeps torch's threads awake from one short kernel to the next.
//
// OpenMP lets them sleep at once if the process has more of them than cores, as when a server calls
// torch from several threads. To wake one then takes longer than a small product does.
#pragma once

#include "kernels/cpu/parallel.h"

namespace jagged::kernels::cpu {

// Runs `work` on this thread, while the others wait for its calls of parallel_for. ATen's own ops
// get only one thread meanwhile.
void with_team(c10::function_ref<void()> work);

// For parallel.cpp. The size is 0 outside such work, and inside the body of a loop.
int64_t team_size();
void share_with_team(int64_t count, int64_t grain, RangeBody body);

} // namespace jagged::kernels::cpu
