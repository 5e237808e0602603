#include "core/layout/raggedness.h"

#include "core/layout/required_ops.h"

namespace jagged {
namespace {

// What a raggedness keeps may later be saved for backward, which inference tensors cannot be.
Tensor lasting(const Tensor& given) {
  const Tensor& tensor = layout_vector(given);
  if (!tensor.defined() || !tensor.is_inference() || is_opaque(tensor)) {
    return tensor;
  }
  const c10::InferenceMode normal(false);
  return tensor.clone();
}

} // namespace

Raggedness::Raggedness(Tensor offsets, Tensor lengths, std::optional<SymInt> rows, Tensor identity,
                       bool is_slice)
    : offsets_(owned(lasting(offsets))),
      stated_lengths_(owned(lasting(lengths))),
      identity_(std::move(identity)),
      opaque_(is_opaque(offsets_)),
      is_slice_(is_slice) {
  if (rows) {
    rows_.get([&] { return *rows; });
  }
}

RaggednessPtr Raggedness::from_offsets(Tensor offsets, std::optional<SymInt> rows) {
  return std::make_shared<Raggedness>(std::move(offsets), Tensor(), std::move(rows));
}

RaggednessPtr Raggedness::from_lengths(const Tensor& lengths, std::optional<SymInt> rows) {
  return from_offsets(derived(lengths, offsets_of), std::move(rows));
}

RaggednessPtr Raggedness::with_holes(Tensor offsets, Tensor lengths, SymInt stored_rows,
                                     bool is_slice) {
  return std::make_shared<Raggedness>(std::move(offsets), std::move(lengths),
                                      std::move(stored_rows), Tensor(), is_slice);
}

RaggednessPtr Raggedness::uniform(const SymInt& batch, const SymInt& length, at::Device device) {
  const at::Device where = is_watched() || device.is_meta() ? device : at::kCPU;
  return from_offsets(iota(batch + 1, where) * at::Scalar(length), batch * length)->to(device);
}

const Tensor& Raggedness::lengths() const {
  return has_holes()
             ? stated_lengths_
             : lengths_.get(offsets_, [&] { return lasting(derived(offsets_, lengths_of)); });
}

const SymInt& Raggedness::row_count() const {
  return rows_.get([&] {
    return opaque_ ? read_count(offsets_.select(0, -1)) : SymInt(numbers(on_host(offsets_)).back());
  });
}

SymInt Raggedness::longest() const {
  return opaque_ ? read_count(lengths().max()) : SymInt(facts().longest);
}

RaggednessPtr Raggedness::packed() const {
  const auto make = [&]() -> RaggednessPtr {
    const auto real = std::make_shared<Raggedness>(derived(stated_lengths_, offsets_of), Tensor(),
                                                   std::nullopt, stated_lengths_);
    real->groups_ = groups_;
    return real;
  };
  return has_holes() ? packed_.get(offsets_, make) : shared_from_this();
}

RaggednessPtr Raggedness::in_groups(const RaggednessPtr& groups) const {
  if (!groups || groups == groups_) {
    return shared_from_this();
  }
  const auto copy = std::make_shared<Raggedness>(
      offsets_, stated_lengths_, rows_.is_made() ? std::optional(row_count()) : std::nullopt,
      identity_, is_slice_);
  copy->groups_ = groups;
  copy->repeated_ = repeated_ && groups_->known_same_lengths(*groups) ? repeated_ : nullptr;
  return copy;
}

RaggednessPtr Raggedness::for_each_row_of(const RaggednessPtr& groups,
                                          std::optional<SymInt> rows) const {
  const Tensor offsets =
      derived(lengths(), groups->offsets(), [&](const Tensor& each, const Tensor& bounds) {
        return offsets_of(prim::broadcast(each, bounds, groups->row_count()));
      });
  const auto result = std::make_shared<Raggedness>(offsets, Tensor(), std::move(rows));
  result->groups_ = groups;
  result->repeated_ = packed();
  return result;
}

RaggednessPtr Raggedness::joined(const Raggedness& groups) const {
  const auto at_bounds = [](const Tensor& all, const Tensor& bounds) {
    return all.index_select(0, bounds);
  };
  return from_offsets(derived(offsets_, groups.offsets(), at_bounds), row_count())
      ->in_groups(groups.groups());
}

RaggednessPtr Raggedness::scaled(const SymInt& factor) const {
  if (known_equal(factor, 1)) {
    return shared_from_this();
  }
  const auto times = [&](const Tensor& vector) { return vector * at::Scalar(factor); };
  const auto result = std::make_shared<Raggedness>(
      derived(offsets_, times), has_holes() ? derived(stated_lengths_, times) : Tensor(),
      row_count() * factor, Tensor(), is_slice_);
  result->groups_ = groups_;
  return result;
}

RaggednessPtr Raggedness::tiled(const SymInt& copies) const {
  if (!is_host_vector(offsets_)) {
    return from_lengths(
        derived(lengths(), [&](const Tensor& each) { return each.repeat_symint({copies}); }),
        row_count() * copies);
  }
  const auto ends = numbers(offsets_).subspan(1);
  const Tensor all = new_host_vector(std::ssize(ends) * copies.expect_int() + 1);
  int64_t* last = all.data_ptr<int64_t>();
  *last = 0;
  for (int64_t i = 0; i < copies; ++i, last += ends.size()) {
    std::ranges::transform(ends, last + 1, [base = *last](int64_t end) { return base + end; });
  }
  return from_offsets(all, *last);
}

RaggednessPtr Raggedness::to(at::Device target) const {
  if (target == device()) {
    return shared_from_this();
  }
  const auto moved = [&](const Tensor& vector) {
    return opaque_ ? vector.to(target) : upload(on_host(vector), target);
  };
  return std::make_shared<Raggedness>(moved(offsets_),
                                      has_holes() ? moved(stated_lengths_) : Tensor(), row_count(),
                                      Tensor(), is_slice_);
}

const Raggedness::Facts& Raggedness::facts() const {
  TORCH_CHECK_NOT_IMPLEMENTED(!opaque_,
                              "this use of a jagged tensor needs its lengths, which are unknown "
                              "while tracing or on the meta device");
  return facts_.get([&] {
    // A tracer may be the first to ask about a real tensor.
    const c10::impl::ExcludeDispatchKeyGuard untraced(
        c10::python_ks | c10::DispatchKeySet(c10::DispatchKey::PreDispatch));
    Facts facts{on_host(offsets_)};
    facts.lengths = has_holes() ? on_host(stated_lengths_) : lasting(lengths_of(facts.offsets));
    const auto all = numbers(facts.lengths);
    facts.shortest = all.empty() ? 0 : all[0];
    uint64_t hash = all.size();
    for (const int64_t length : all) {
      facts.shortest = std::min(facts.shortest, length);
      facts.longest = std::max(facts.longest, length);
      hash = (hash ^ (hash >> 29) ^ length) * 0x9E3779B97F4A7C15ULL;
    }
    facts.hash = static_cast<int64_t>(hash >> 4);
    return facts;
  });
}

bool Raggedness::known_uniform(int64_t length) const {
  return !opaque_ && facts().shortest == length && facts().longest == length;
}

bool Raggedness::known_same_lengths(const Raggedness& other) const {
  if (this == &other ||
      (offsets_.is_same(other.offsets_) && stated_lengths_.is_same(other.stated_lengths_))) {
    return true;
  }
  if (opaque_ || other.opaque_) {
    return identity().is_same(other.identity());
  }
  if (!has_holes() && !other.has_holes() && offsets_.is_cpu() && other.offsets_.is_cpu()) {
    return std::ranges::equal(numbers(on_host(offsets_)), numbers(on_host(other.offsets_)));
  }
  return std::ranges::equal(numbers(facts().lengths), numbers(other.facts().lengths));
}

void Raggedness::require_same_lengths(std::string_view op, const Raggedness& other) const {
  if (known_same_lengths(other)) {
    return;
  }
  TORCH_CHECK(expect(batch().sym_eq(other.batch())), op,
              ": jagged operands must have equal lengths, but their batches hold ", batch(),
              " and ", other.batch(), " sequences");
  const bool known = !opaque_ && !other.opaque_;
  const Tensor& own = known ? facts().lengths : lengths();
  const Tensor& others = known ? other.facts().lengths : other.lengths();
  require(own == others,
          c10::str(op,
                   ": jagged operands must have equal lengths, but sequence {} has {0} rows in one "
                   "and {1} in the other"),
          {own, others});
}

void Raggedness::require_length(std::string_view op, const SymInt& length,
                                std::string_view reason) const {
  if (opaque_ || !known_uniform(length.expect_int())) {
    const Tensor& own = lengths_to_check();
    const Tensor wanted = at::full_like(own, at::Scalar(length));
    require(
        own == wanted,
        c10::str(op, ": ", reason, ", so every length must be {0}, but sequence {} has length {1}"),
        {wanted, own});
  }
}

void Raggedness::require_at_least(std::string_view op, const SymInt& length, Fault fault) const {
  if (opaque_ || facts().shortest < length) {
    const Tensor& own = lengths_to_check();
    const Tensor wanted = at::full_like(own, at::Scalar(length));
    const char* need =
        known_equal(length, 1) ? "no sequence may be empty" : "every length must be at least {0}";
    require(own >= wanted, c10::str(op, ": ", need, ", but sequence {} has length {1}"),
            {wanted, own}, fault);
  }
}

Tensor Raggedness::spread(const Tensor& per_sequence) const {
  return prim::broadcast(per_sequence, offsets_, row_count());
}

Tensor Raggedness::positions() const {
  return iota(row_count(), device()) - spread(starts());
}

Tensor Raggedness::compact(const Tensor& values, int64_t dim) const {
  if (!has_holes()) {
    return values;
  }
  const RaggednessPtr real = packed();
  return move_dim(prim::take_ranges(move_dim(values, dim, 0), starts(), real->offsets(),
                                    real->row_count(), true),
                  0, dim);
}

Tensor Raggedness::with_zero_holes(const Tensor& packed_values, int64_t dim) const {
  if (!has_holes()) {
    return packed_values;
  }
  return move_dim(prim::put_ranges(move_dim(packed_values, dim, 0), starts(), packed()->offsets(),
                                   row_count(), 0, true),
                  0, dim);
}

Tensor Raggedness::stored_rows() const {
  const RaggednessPtr real = packed();
  return iota(real->row_count(), device()) + real->spread(starts() - real->starts());
}

} // namespace jagged
