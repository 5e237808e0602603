#include "ops/jagged/recycling.h"

#include "core/layout/host_copy.h"
#include "core/tracing/symbolic.h"
#include "core/tracing/transforms.h"

#include <ATen/EmptyTensor.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/alignment.h>
#include <sys/mman.h>

#include <deque>
#include <mutex>

namespace jagged {
namespace {

constexpr size_t kMostKept = size_t{256} << 20;

// A header before the data points to the block. So the data can be their own context, which
// copy-on-write requires.
struct Block {
  static constexpr size_t kHeader = c10::gAlignment;

  explicit Block(size_t room) : memory(with_huge_pages(kHeader + room)), bytes(room) {
    *static_cast<Block**>(memory.get()) = this;
  }
  void* data() const { return static_cast<char*>(memory.get()) + kHeader; }
  static Block* of(void* data) {
    return *reinterpret_cast<Block**>(static_cast<char*>(data) - kHeader);
  }

  c10::DataPtr memory;
  size_t bytes;
};

// It never waits for its lock, which a thread may have held during a fork.
class Recycler final : public c10::Allocator {
 public:
  static Recycler& get() {
    static auto* const recycler = new Recycler; // It must outlive every tensor.
    return *recycler;
  }

  c10::DataPtr allocate(size_t bytes) override {
    if (bytes < kLeastRecycledBytes || bytes > kMostKept / 2 || c10::memoryProfilingEnabled()) {
      return with_huge_pages(bytes);
    }
    std::unique_ptr<Block> block = take(bytes);
    if (!block) {
      block = std::make_unique<Block>(bytes + bytes / 4); // The next batch may be a little larger.
    }
    void* const data = block.release()->data();
    return {data, data, keep, at::kCPU};
  }

  void copy_data(void* to, const void* from, size_t count) const override {
    default_copy_data(to, from, count);
  }

 private:
  // glibc keeps freed memory in proportion to the largest block that it has seen freed, up to 32
  // MB. It no longer sees ours, so it is shown one, for the sake of the ops between the layers.
  Recycler() { c10::GetCPUAllocator()->allocate(size_t{31} << 20); }

  std::unique_ptr<Block> take(size_t bytes) {
    const std::unique_lock lock(mutex_, std::try_to_lock);
    if (!lock) {
      return nullptr;
    }
    const auto found = std::ranges::find_if(kept_, [&](const auto& block) {
      return block->bytes >= bytes && block->bytes <= 2 * bytes;
    });
    if (found == kept_.end()) {
      return nullptr;
    }
    std::unique_ptr<Block> block = std::move(*found);
    kept_.erase(found);
    bytes_ -= block->bytes;
    return block;
  }

  static void keep(void* data) {
    std::unique_ptr<Block> block(Block::of(data));
    Recycler& self = get();
    if (const std::unique_lock lock(self.mutex_, std::try_to_lock); lock) {
      self.bytes_ += block->bytes;
      self.kept_.push_front(std::move(block));
      for (; self.bytes_ > kMostKept; self.kept_.pop_back()) {
        self.bytes_ -= self.kept_.back()->bytes;
      }
    }
  }

  std::mutex mutex_;
  std::deque<std::unique_ptr<Block>> kept_; // the most recently freed first
  size_t bytes_ = 0;
};

} // namespace

c10::DataPtr with_huge_pages(size_t bytes) {
  c10::DataPtr memory = c10::GetCPUAllocator()->allocate(bytes);
#ifdef MADV_HUGEPAGE
  constexpr size_t kPage = size_t{2} << 20;
  void* first = memory.get();
  if (std::align(kPage, kPage, first, bytes) != nullptr) {
    madvise(first, bytes / kPage * kPage, MADV_HUGEPAGE);
  }
#endif
  return memory;
}

bool is_plain_on_cpu(const Tensor& x) {
  using c10::DispatchKey;
  constexpr c10::DispatchKeySet kUsual({DispatchKey::CPU, DispatchKey::AutogradCPU,
                                        DispatchKey::ADInplaceOrView, DispatchKey::AutocastCPU});
  return kUsual.has_all(x.key_set()) && !is_opaque(x) && !is_watched() && !is_in_transform() &&
         !c10::impl::tls_is_dispatch_key_included(DispatchKey::Tracer);
}

Tensor new_recycled(const Tensor& like, SymIntArrayRef shape) {
  // In deterministic mode, at::empty fills its result.
  if (!like.is_cpu() || is_opaque(like) || at::globalContext().deterministicAlgorithms()) {
    return at::empty_symint(shape, like.options());
  }
  return at::detail::empty_generic(C10_AS_INTARRAYREF_SLOW(shape), &Recycler::get(),
                                   c10::DispatchKeySet(c10::DispatchKey::CPU), like.scalar_type(),
                                   std::nullopt);
}

} // namespace jagged
