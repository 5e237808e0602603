// Searches over pairs of rows, which hold no more than tiles of the pairs. Only the CPU has these
// kernels.
#pragma once

#include "kernels/common/arguments.h"

namespace jagged::kernels::cpu {

// Contiguous rows, cut into sets of fewer than 2^31.
struct Sets {
  const void* data;
  const int64_t* offsets;
  int64_t count;

  int64_t size(int64_t i) const { return offsets[i + 1] - offsets[i]; }
  template <class T>
  const T* row(int64_t i, int64_t position, int64_t width) const {
    return static_cast<const T*>(data) + (offsets[i] + position) * width;
  }
};

// The results are (query rows, k), and come filled with infinity and -1.
struct Nearest {
  DType dtype; // float or double
  int64_t width;
  Sets queries, points;
  int64_t k;
  double radius;
  void* distances;
  int64_t* indices;
};

struct Farthest {
  DType dtype; // float or double
  int64_t width;
  Sets points;
  const int64_t* pick_offsets; // No set has more picks than points.
  int64_t* indices;
};

// It writes one of the two results.
struct MaxSim {
  DType dtype; // float or double
  int64_t width;
  Sets queries, documents;
  void* scores = nullptr; // (queries, documents)
  // (documents, query rows): the position of each row's first best match, or 0 if there is none.
  int64_t* matches = nullptr;
};

struct SearchKernels {
  void (*nearest)(const Nearest&);
  void (*farthest)(const Farthest&);
  void (*maxsim)(const MaxSim&);
  // For cdist. Rounding may have made a square negative, and a distance of 0 gives a ratio of 0.
  void (*take_roots)(int64_t count, float* squares);
  void (*divide_by_distances)(int64_t count, const float* gradients, const float* distances,
                              float* ratios);
};

const SearchKernels& search_kernels();

} // namespace jagged::kernels::cpu
