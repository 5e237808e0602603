// Layer norm and RMS norm over all the elements of each sequence.
#include "kernels/cpu/simd/entries.h"
#include "kernels/cpu/simd/strips.h"

namespace jagged::kernels::cpu::CPU_CAPABILITY {
namespace {

template <class T, class F>
Vec<T> mean_of(const Run<T>& run, const F& f) {
  return run.template reduce<Sum>(f).vectors[0] / Vec<T>(static_cast<Acc<T>>(run.size()));
}

template <class T>
struct Moments {
  Vec<T> mean;
  Vec<T> scale;

  // Two passes: the mean of squares less the squared mean would cancel when the mean is large.
  Moments(const Run<T>& run, bool centred, double eps, const T* x)
      : mean(centred ? mean_of(run, [=](auto at) { return at.read(x); }) : Vec<T>(0)) {
    const Vec<T> variance = mean_of(run, [x, mean = mean](auto at) {
      const Vec<T> distance = at.read(x) - mean;
      return distance * distance;
    });
    scale = (variance + Vec<T>(static_cast<Acc<T>>(eps))).rsqrt();
  }

  Vec<T> normalise(const Vec<T>& value) const { return (value - mean) * scale; }
};

template <class T>
void forward(const Rows& rows, bool centred, double eps, const T* x, T* y) {
  for_each_run<T>(rows, [=](const Run<T>& run) {
    const Moments<T> moments(run, centred, eps, x);
    run.each([=](auto at) { at.write(y, moments.normalise(at.read(x))); });
  });
}

template <class T>
void backward(const Rows& rows, bool centred, double eps, const T* dy, const T* x, T* dx) {
  for_each_run<T>(rows, [=](const Run<T>& run) {
    const Moments<T> moments(run, centred, eps, x);
    const Vec<T> shift = centred ? mean_of(run, [=](auto at) { return at.read(dy); }) : Vec<T>(0);
    const Vec<T> slope =
        mean_of(run, [=](auto at) { return at.read(dy) * moments.normalise(at.read(x)); });
    run.each([=](auto at) {
      at.write(dx, (at.read(dy) - shift - moments.normalise(at.read(x)) * slope) * moments.scale);
    });
  });
}

} // namespace

void norm(const Rows& rows, bool centred, double eps, const void* x, void* y) {
  with_floating_type(rows.dtype, [&]<class T>() {
    forward(rows, centred, eps, static_cast<const T*>(x), static_cast<T*>(y));
  });
}

void norm_backward(const Rows& rows, bool centred, double eps, const void* dy, const void* x,
                   void* dx) {
  with_floating_type(rows.dtype, [&]<class T>() {
    backward(rows, centred, eps, static_cast<const T*>(dy), static_cast<const T*>(x),
             static_cast<T*>(dx));
  });
}

} // namespace jagged::kernels::cpu::CPU_CAPABILITY
