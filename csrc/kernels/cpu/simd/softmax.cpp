// Softmax and log-softmax down each column of each sequence.
#include "kernels/cpu/simd/entries.h"
#include "kernels/cpu/simd/strips.h"

namespace jagged::kernels::cpu::CPU_CAPABILITY {
namespace {

// Four cache lines of floats.
constexpr int kVectors = 256 / sizeof(Vec<float>);

template <class T>
void forward(const Rows& rows, bool log, const T* x, T* y) {
  for_each_strip<T, kVectors>(rows, [=](const auto& strip) {
    // A NaN in the column reaches every output through the total.
    const auto peak = strip.template reduce<MaxIgnoringNan>([=](auto at) { return at.read(x); });
    const auto weight = [=](auto at) { return exp_negative(at.read(x) - at[peak]); };
    // Half types would round the weights twice if they were kept in y.
    const bool keep = !log && !kIsHalf<T>;
    const int64_t next = strip.next;
    const auto total = strip.template reduce<Sum>([=](auto at) {
      at.prefetch(x, next);
      const Vec<T> value = weight(at);
      if (keep) {
        at.write(y, value);
      }
      return value;
    });
    if (log) {
      const auto shift = total.map([](const Vec<T>& sum) { return sum.log(); });
      strip.each([=](auto at) { at.write(y, at.read(x) - at[peak] - at[shift]); });
    } else {
      const auto scale = total.map([](const Vec<T>& sum) { return sum.reciprocal(); });
      strip.each([=](auto at) { at.write(y, (kIsHalf<T> ? weight(at) : at.read(y)) * at[scale]); });
    }
  });
}

template <class T>
void backward(const Rows& rows, bool log, const T* dy, const T* y, T* dx) {
  for_each_strip<T, kVectors>(rows, [=](const auto& strip) {
    const auto total = strip.template reduce<Sum>(
        [=](auto at) { return log ? at.read(dy) : at.read(dy) * at.read(y); });
    strip.each([=](auto at) {
      at.write(dx, log ? at.read(dy) - exp_negative(at.read(y)) * at[total]
                       : at.read(y) * (at.read(dy) - at[total]));
    });
  });
}

} // namespace

void softmax(const Rows& rows, bool log, const void* x, void* y) {
  Types::floating(rows.dtype, [&]<class T>() {
    forward(rows, log, static_cast<const T*>(x), static_cast<T*>(y));
  });
}

void softmax_backward(const Rows& rows, bool log, const void* dy, const void* y, void* dx) {
  Types::floating(rows.dtype, [&]<class T>() {
    backward(rows, log, static_cast<const T*>(dy), static_cast<const T*>(y), static_cast<T*>(dx));
  });
}

} // namespace jagged::kernels::cpu::CPU_CAPABILITY
