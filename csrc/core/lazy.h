#pragma once

#include <atomic>
#include <memory>

namespace jagged {

// A value made on first use. Threads that race each make one and the first is kept: no lock is held
// while making it, so it cannot deadlock against the GIL.
template <class T>
class Lazy {
 public:
  Lazy() = default;
  Lazy(const Lazy&) = delete;
  Lazy& operator=(const Lazy&) = delete;
  ~Lazy() { delete value_.load(std::memory_order_acquire); }

  template <class Make>
  const T& get(const Make& make) const {
    T* known = value_.load(std::memory_order_acquire);
    if (known == nullptr) {
      auto made = std::make_unique<T>(make());
      if (value_.compare_exchange_strong(known, made.get(), std::memory_order_acq_rel)) {
        known = made.release();
      }
    }
    return *known;
  }

  bool is_made() const { return value_.load(std::memory_order_acquire) != nullptr; }
  void reset() {
    if (is_made()) {
      delete value_.exchange(nullptr);
    }
  }

 private:
  mutable std::atomic<T*> value_ = nullptr;
};

} // namespace jagged
