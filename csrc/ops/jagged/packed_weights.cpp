#include "ops/jagged/packed_weights.h"

#include "core/tracing/symbolic.h"
#include "ops/jagged/recycling.h"

#include <c10/core/impl/COW.h>
#include <pthread.h>

#include <mutex>

namespace jagged {
namespace {

namespace cow = c10::impl::cow;
namespace cpu = kernels::cpu;

// Which part of a storage was packed, and into which type.
using Part = std::array<int64_t, 7>;

struct Entry {
  c10::weak_intrusive_ptr<c10::StorageImpl> storage; // which keeps its address from being reused
  uint64_t hash = 0;
  // A write that had begun before the mark was set goes on unseen. It shows in the next hash, or
  // when it ends and counts a version.
  bool is_settled = false;
  int64_t version = 0;
  std::vector<std::pair<Part, std::shared_ptr<const PackedWeight>>> copies;
};

class Table {
 public:
  static Table& get() {
    static auto* const table = new Table; // It must outlive every tensor.
    return *table;
  }

  // The three functions below need this lock.
  std::mutex mutex;

  Entry& current(const Tensor& x) {
    c10::StorageImpl& storage = *x.storage().unsafeGetStorageImpl();
    auto place = entries_.find(&storage);
    // NumPy takes away the right to resize, and may then write at any time.
    const int64_t version = version_of(x);
    if (place != entries_.end() && place->second.is_settled && version <= place->second.version &&
        storage.resizable() && cow::is_cow_data_ptr(storage.data_ptr())) {
      return place->second;
    }
    if (place == entries_.end()) {
      std::erase_if(entries_, [](const auto& entry) { return entry.second.storage.expired(); });
      place = entries_.emplace(&storage, Entry{x.storage().getWeakStorageImpl()}).first;
    }
    if (storage.resizable() && cow::has_simple_data_ptr(storage)) {
      cow::lazy_clone_storage(storage); // With the clone gone, a write copies nothing.
    }
    const std::string_view bytes(static_cast<const char*>(storage.data()), storage.nbytes());
    Entry& entry = place->second;
    const uint64_t hash = std::hash<std::string_view>()(bytes);
    entry.is_settled = std::exchange(entry.hash, hash) == hash;
    entry.version = std::max(entry.version, version);
    if (!entry.is_settled) {
      entry.copies.clear();
    }
    return entry;
  }

  Entry* find(const Tensor& x) {
    const auto place = entries_.find(x.storage().unsafeGetStorageImpl());
    return place == entries_.end() ? nullptr : &place->second;
  }

  void erase(const Tensor& x) { entries_.erase(x.storage().unsafeGetStorageImpl()); }

 private:
  Table() {
    const auto unlock = [] { get().mutex.unlock(); };
    pthread_atfork([] { get().mutex.lock(); }, unlock, unlock);
  }

  std::unordered_map<const c10::StorageImpl*, Entry> entries_;
};

// A contiguous copy. Few weights fill a huge page, so neighbours share blocks of them.
Tensor in_shared_block(const Tensor& x) {
  constexpr size_t kLeastBytes = size_t{1} << 16, kBlockBytes = size_t{32} << 20;
  if (x.nbytes() < kLeastBytes) {
    return x.contiguous();
  }
  static std::weak_ptr<c10::DataPtr> latest;
  static size_t used = 0;
  std::unique_lock lock(Table::get().mutex);
  std::shared_ptr<c10::DataPtr> block = latest.lock();
  if (!block || used + x.nbytes() > kBlockBytes) {
    latest = block =
        std::make_shared<c10::DataPtr>(with_huge_pages(std::max(kBlockBytes, x.nbytes())));
    used = 0;
  }
  char* const data = static_cast<char*>(block->get()) + std::exchange(used, used + x.nbytes());
  lock.unlock();
  return at::from_blob(data, x.sizes(), [block](void*) {}, x.options()).copy_(x);
}

int64_t shortfall(int64_t size, int64_t step) {
  return (step - size % step) % step;
}

// With zeros that fill the last panels and words.
Tensor filled(const Tensor& rows, int64_t in_word) {
  return at::constant_pad_nd(rows, {0, shortfall(rows.size(1), in_word * cpu::kPanel), 0,
                                    shortfall(rows.size(0), cpu::kPanelPair)});
}

// For each column, the finest step at which its weights fit in bytes, and its runs in their sum.
Tensor int8_scales(const Tensor& weight) {
  const Tensor runs =
      filled(weight.to(at::kFloat), 4)
          .slice(0, 0, weight.size(0))
          .reshape({weight.size(0), -1, 2, cpu::kPanel / cpu::kInt8Run, cpu::kInt8Run});
  const Tensor sizes = runs.abs();
  const Tensor larger_side = (sizes.sum(2).sum(3) + runs.sum(2).sum(3).abs()).amax({1, 2}) / 2;
  // Rounding may add a half to each of a run's weights.
  return at::maximum(sizes.flatten(1).amax(1) / 127,
                     larger_side / (cpu::kInt8RunSum - cpu::kInt8Run));
}

} // namespace

uint64_t content_stamp(const Tensor& x) {
  const std::scoped_lock lock(Table::get().mutex);
  return Table::get().current(x).hash;
}

std::shared_ptr<const PackedWeight> PackedWeight::of(const Tensor& weight, at::ScalarType type) {
  // A model that slices its weights in ever new ways must not fill the memory.
  constexpr size_t kMostCopies = 256;
  const Part part{
      weight.storage_offset(),   weight.size(0),   weight.size(1),
      weight.stride(0),          weight.stride(1), static_cast<int64_t>(weight.scalar_type()),
      static_cast<int64_t>(type)};
  Table& table = Table::get();
  std::unique_lock lock(table.mutex);
  const Entry& entry = table.current(weight);
  for (const auto& [known, copy] : entry.copies) {
    if (known == part) {
      return copy;
    }
  }
  const uint64_t hash = entry.hash;
  lock.unlock();
  auto copy = std::make_shared<const PackedWeight>(weight, type);
  lock.lock();
  if (Entry* now = table.find(weight); now != nullptr && now->hash == hash) {
    std::erase_if(now->copies, [&, is_full = now->copies.size() >= kMostCopies](const auto& other) {
      return is_full || other.first == part;
    });
    now->copies.emplace_back(part, copy);
  }
  return copy;
}

void PackedWeight::forget(const Tensor& weight) {
  const std::scoped_lock lock(Table::get().mutex);
  Table::get().erase(weight);
}

PackedWeight::PackedWeight(const Tensor& weight, at::ScalarType type)
    : exact_(type == at::kChar ? weight.size(1) : 0) {
  const at::AutoDispatchBelowADInplaceOrView below;
  Tensor rows = weight;
  if (type == at::kChar) {
    const Tensor scale = int8_scales(weight);
    rows = (weight / scale.unsqueeze(1)).nan_to_num_(0).round_().clamp_(-127, 127);
    scales_ = at::stack({scale, rows.sum(1)});
  } else if (type == at::kFloat && at::equal(weight.to(at::kBFloat16).to(weight.dtype()), weight)) {
    type = at::kBFloat16;
  }
  const auto in_word = static_cast<int64_t>(4 / c10::elementSize(type));
  rows = filled(rows.to(type), in_word);
  rows = rows.reshape({rows.size(0) / cpu::kPanel, cpu::kPanel, -1, in_word, cpu::kPanel});
  panels_ = in_shared_block(rows.permute({0, 2, 4, 1, 3}));
}

PackedWeight::~PackedWeight() {
  for (const auto& weights : exact_) {
    delete[] weights.load();
  }
}

const float* PackedWeight::scales() const {
  return scales_.defined() ? scales_.const_data_ptr<float>() : nullptr;
}

const float* PackedWeight::exact_weights(const Tensor& weight, int64_t input) const {
  const float* known = exact_[input].load(std::memory_order_acquire);
  if (known != nullptr) {
    return known;
  }
  auto* const made = new float[panels_.size(0) * cpu::kPanel](); // The kernel reads whole panels.
  const auto copy = [&](const auto* data) {
    for (int64_t n = 0, step = weight.stride(0), end = weight.size(0); n < end; ++n) {
      made[n] = data[n * step];
    }
  };
  const int64_t first = input * weight.stride(1);
  weight.scalar_type() == at::kFloat ? copy(weight.const_data_ptr<float>() + first)
                                     : copy(weight.const_data_ptr<at::BFloat16>() + first);
  if (exact_[input].compare_exchange_strong(known, made)) {
    return made;
  }
  delete[] made;
  return known;
}

} // namespace jagged
