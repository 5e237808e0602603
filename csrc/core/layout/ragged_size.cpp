#include "core/layout/ragged_size.h"

#include "core/scope.h"
#include "core/tracing/front_end.h"

#include <c10/core/ConstantSymNodeImpl.h>

namespace jagged {

namespace {

using c10::SymNode;

// The scope that must settle what its own code asks of a ragged size.
Scope* asking_scope() {
  return is_in_rule() ? nullptr : Scope::current();
}

// factor * length + shift or, with no raggedness, the constant `shift`.
class SizeNode final : public c10::SymNodeImpl {
 public:
  const RaggednessPtr raggedness;
  const int64_t factor, shift;
  bool may_be_negative = false; // of opaque lengths that arithmetic gave

  SizeNode(RaggednessPtr of, int64_t times, int64_t plus)
      : raggedness(times == 0 ? nullptr : std::move(of)),
        factor(raggedness ? times : 0),
        shift(plus) {}

  static SymNode make(RaggednessPtr raggedness, int64_t factor = 1, int64_t shift = 0) {
    return c10::make_intrusive<SizeNode>(std::move(raggedness), factor, shift);
  }

  Tensor values() const {
    const auto scaled = [&](const Tensor& lengths) { return lengths * factor + shift; };
    return factor == 1 && shift == 0 ? raggedness->lengths()
                                     : derived(raggedness->lengths(), scaled);
  }

  bool is_int() override { return true; }
  bool is_bool() override { return false; }
  bool is_float() override { return false; }
  bool is_symbolic() override { return false; }
  // Dynamo leaves an input without a hint to eager code.
  bool has_hint() override { return raggedness == nullptr; }
  bool is_nested_int() const override { return raggedness != nullptr; }
  bool is_constant() override { return raggedness == nullptr; }
  std::optional<int64_t> constant_int() override {
    return raggedness ? std::nullopt : std::optional(shift);
  }
  std::optional<int64_t> maybe_as_int() override { return constant_int(); }
  std::optional<int64_t> nested_int_coeff() override { return factor; }
  std::optional<int64_t> nested_int() override {
    if (!raggedness) {
      return std::nullopt;
    }
    return (raggedness->opaque() ? reinterpret_cast<intptr_t>(raggedness.get())
                                 : raggedness->facts().hash) +
           shift;
  }

  SymNode clone() override { return make(raggedness, factor, shift); }
  SymNode wrap_int(int64_t number) override { return make(nullptr, 0, number); }
  SymNode wrap_bool(bool value) override {
    return c10::make_intrusive<c10::ConstantSymNodeImpl<bool>>(value);
  }
  SymNode wrap_float(double) override { refuse(); }
  SymNode sym_float() override { refuse(); }
  SymNode int_truediv(const SymNode&) override { refuse(); }
  int64_t guard_int(const char*, int64_t) override { return int_(); }
  int64_t int_() override {
    if (raggedness && asking_scope() != nullptr) {
      return agreed(values(), "it needs the ragged size as one number");
    }
    if (raggedness) {
      refuse();
    }
    return shift;
  }

  std::string str() override {
    if (!raggedness) {
      return std::to_string(shift);
    }
    // Equal lengths print alike, and others almost never do.
    const std::string name =
        raggedness->opaque() ? "j" : c10::str("j", raggedness->facts().hash % 1000);
    return c10::str(factor == 1 ? "" : c10::str(factor, "*"), name, shift > 0 ? "+" : "",
                    shift == 0 ? "" : std::to_string(shift));
  }
  std::string _graph_repr() override { return str(); }

  SymNode neg() override { return make(raggedness, -factor, -shift); }
  SymNode add(const SymNode& other) override { return combine(Arithmetic::Add, other); }
  SymNode sub(const SymNode& other) override { return combine(Arithmetic::Subtract, other); }
  SymNode mul(const SymNode& other) override { return combine(Arithmetic::Multiply, other); }
  SymNode floordiv(const SymNode& other) override { return combine(Arithmetic::Divide, other); }
  SymNode int_floordiv(const SymNode& other) override { return floordiv(other); }
  SymNode mod(const SymNode& other) override { return combine(Arithmetic::Remainder, other); }
  SymNode sym_min(const SymNode& other) override { return combine(Arithmetic::Min, other); }
  SymNode sym_max(const SymNode& other) override { return combine(Arithmetic::Max, other); }

  SymNode eq(const SymNode& other) override { return wrap_bool(equals(other)); }
  SymNode ne(const SymNode& other) override { return wrap_bool(!equals(other)); }
  SymNode gt(const SymNode& other) override { return wrap_bool(exceeds(other, 0)); }
  SymNode ge(const SymNode& other) override { return wrap_bool(exceeds(other, -1)); }
  SymNode lt(const SymNode& other) override { return wrap_bool(!exceeds(other, -1)); }
  SymNode le(const SymNode& other) override { return wrap_bool(!exceeds(other, 0)); }

  // Sums and multiples of one raggedness need no pass over the lengths.
  SymNode combine(Arithmetic op, const SymNode& other) {
    const Ptr b = of(other);
    const RaggednessPtr& either = raggedness ? raggedness : b->raggedness;
    const bool has_constant = !raggedness || !b->raggedness;
    if (op == Arithmetic::Multiply && has_constant) {
      return make(either, factor * b->shift + b->factor * shift, shift * b->shift);
    }
    if (op <= Arithmetic::Subtract &&
        (has_constant || raggedness->known_same_lengths(*b->raggedness))) {
      const int64_t sign = op == Arithmetic::Add ? 1 : -1;
      return make(either, factor + sign * b->factor, shift + sign * b->shift);
    }
    TORCH_CHECK(same_batch(*b), "ragged sizes must come from batches of one size, but got ",
                raggedness->batch(), " and ", b->raggedness->batch(), " sequences");
    const Unwatched own_work;
    return size_with_values(derived(values_like(*b), b->values_like(*this), function_of(op)),
                            either->groups())
        .toSymNode();
  }

 private:
  using Ptr = c10::intrusive_ptr<SizeNode>;
  using Bounds = std::pair<int64_t, int64_t>;

  [[noreturn]] void refuse() {
    if (Scope* scope = asking_scope()) {
      scope->refuse("it passes the ragged size to code that needs one float");
    }
    TORCH_CHECK(false, "the ragged size ", str(),
                " is a different number for each sequence, so it cannot be used as one here. "
                "torch_jagged.batched runs code that needs one number. For the lengths as a "
                "tensor, write x.offsets().diff() on a contiguous x");
  }

  static Ptr of(const SymNode& node) {
    if (auto* ours = dynamic_cast<SizeNode*>(node.get())) {
      return Ptr::reclaim_copy(ours);
    }
    const std::optional<int64_t> number = node->constant_int();
    TORCH_CHECK(number, "a ragged size cannot be combined with ", node->str());
    return c10::make_intrusive<SizeNode>(nullptr, 0, *number);
  }

  bool same_batch(const SizeNode& other) const {
    return !raggedness || !other.raggedness || raggedness->batch() == other.raggedness->batch();
  }

  Tensor values_like(const SizeNode& other) const {
    return raggedness         ? values()
           : other.raggedness ? values_or_number(shift, other.raggedness->lengths())
                              : at::full({1}, shift);
  }

  Bounds bounds() const {
    if (!raggedness) {
      return {shift, shift};
    }
    const auto& facts = raggedness->facts();
    return std::minmax({factor * facts.shortest + shift, factor * facts.longest + shift});
  }

  // Rules compare shapes with ==, so for them it is an answer about the whole batch.
  bool equals(const SymNode& other) {
    if (other->is_symbolic() ||
        (other->is_nested_int() &&
         (dynamic_cast<SizeNode*>(other.get()) == nullptr || !same_batch(*of(other))))) {
      return false;
    }
    const Ptr b = of(other);
    const bool is_alike = raggedness && b->raggedness && factor == b->factor && shift == b->shift;
    if (is_alike && raggedness->known_same_lengths(*b->raggedness)) {
      return true;
    }
    if (asking_scope() != nullptr) {
      return agreed(compared(values_like(*b), Comparison::Equal, b->values_like(*this)),
                    kComparesSizes) != 0;
    }
    if (is_alike) {
      return false;
    }
    const bool opaque =
        (raggedness && raggedness->opaque()) || (b->raggedness && b->raggedness->opaque());
    return !opaque && of(sub(other))->bounds() == Bounds{0, 0};
  }

  bool exceeds(const SymNode& other, int64_t margin) {
    const auto [low, high] = of(sub(other))->bounds();
    if (low <= margin && high > margin && asking_scope() != nullptr) {
      agreed(to_check(of(sub(other))->values()) > margin, kComparesSizes);
    }
    TORCH_CHECK(low > margin || high <= margin, "comparing ", str(), " with ", other->str(),
                " has no one answer: their difference runs from ", low, " to ", high,
                " over the sequences. torch_jagged.batched splits the batch by the answer");
    return low > margin;
  }
};

const SizeNode* node_of(const SymInt& size) {
  return size.is_heap_allocated() ? dynamic_cast<const SizeNode*>(size.toSymNodeImplUnowned())
                                  : nullptr;
}

// A tracer's sizes are its own symbols. This leads from each back to a raggedness.
struct Traced {
  std::weak_ptr<const Raggedness> raggedness;
  int64_t recording = 0;
  bool may_be_negative = false;
};
thread_local std::unordered_map<std::string, Traced> traced;

RaggednessPtr find_traced(const std::string& symbol) {
  const auto found = traced.find(symbol);
  return found == traced.end() ? nullptr : found->second.raggedness.lock();
}

void require_not_negative(const Tensor& lengths) {
  require(lengths >= 0, "a size must not be negative, but is {0} for sequence {}", {lengths});
}

RaggednessPtr traced_raggedness(const SymInt& size) {
  const RaggednessPtr found = find_traced(size.toSymNode()->str());
  TORCH_CHECK_NOT_IMPLEMENTED(found, "the size ", size,
                              " is not the ragged size of a native jagged tensor in this graph");
  return found;
}

// Within a recording the first stays: later ones are of gradients, which a forward op must not
// read.
void remember_traced(const std::string& symbol, const RaggednessPtr& raggedness,
                     int64_t recording) {
  if (recording < 0) {
    return;
  }
  std::erase_if(traced, [](const auto& entry) { return entry.second.raggedness.expired(); });
  if (Traced& known = traced[symbol]; recording == 0 || known.recording != recording) {
    known = {raggedness, recording, known.may_be_negative && known.raggedness.lock() == raggedness};
  }
}

} // namespace

SymInt ragged_size(const RaggednessPtr& raggedness) {
  const FrontEnd* binding = front_end.load();
  if (raggedness->opaque() && binding != nullptr) {
    if (const auto found = binding->traced_size(raggedness->identity())) {
      remember_traced(found->first.toSymNode()->str(), raggedness, found->second);
      return found->first;
    }
  }
  return SymInt(SizeNode::make(raggedness));
}

SymInt ragged_stride(const RaggednessPtr& raggedness, const SymInt& row_stride) {
  const SymInt size = ragged_size(raggedness);
  if (node_of(size) == nullptr) {
    return front_end.load()->traced_stride(size, row_stride);
  }
  if (row_stride.is_heap_allocated()) {
    return size; // only its being ragged is ever used, and a guard would fix the row stride
  }
  const int64_t stride = row_stride.expect_int();
  return stride == 0 ? SymInt(0) : SymInt(SizeNode::make(raggedness, stride));
}

bool is_ragged(const SymInt& size) {
  return size.is_heap_allocated() && size.toSymNodeImplUnowned()->is_nested_int();
}

bool any_ragged(SymIntArrayRef sizes) {
  return std::ranges::any_of(sizes, is_ragged);
}

bool same_sizes(SymIntArrayRef a, SymIntArrayRef b) {
  return std::ranges::equal(a, b, [](const SymInt& x, const SymInt& y) {
    // A ragged symbol that was made inside a graph has no input to guard on.
    if (is_ragged(x) != is_ragged(y) &&
        (is_ragged(x) ? x : y).toSymNodeImplUnowned()->is_symbolic()) {
      return false;
    }
    // A tracer's symbols can be compared with ours only from our side.
    return node_of(y) != nullptr ? y == x : x == y;
  });
}

Tensor values_of(const SymInt& size) {
  const SizeNode* node = node_of(size);
  return node != nullptr ? node->values() : traced_raggedness(size)->lengths();
}

Tensor values_or_number(const SymInt& size, const Tensor& like) {
  return is_ragged(size) ? values_of(size) : derived(like, [&](const Tensor& each) {
    return at::full_like(each, at::Scalar(size));
  });
}

RaggednessPtr groups_of(const SymInt& size) {
  const SizeNode* node = node_of(size);
  const RaggednessPtr own = node != nullptr ? node->raggedness : holder_of(size);
  return own ? own->groups() : nullptr;
}

SymInt size_with_values(const Tensor& values, const RaggednessPtr& groups) {
  const int64_t lowest =
      values.numel() == 0 ? 0 : std::min<int64_t>(to_check(values).min().item<int64_t>(), 0);
  const Tensor lengths = derived(values, [&](const Tensor& each) { return each - lowest; });
  return SymInt(SizeNode::make(Raggedness::from_lengths(lengths)->in_groups(groups), 1, lowest));
}

RaggednessPtr holder_of(const SymInt& size) {
  return is_ragged(size) && node_of(size) == nullptr ? find_traced(size.toSymNode()->str())
                                                     : nullptr;
}

HeldSize combine_sizes(const SymInt& a, Arithmetic op, const SymInt& b) {
  const SymInt& ragged = is_ragged(a) ? a : b;
  const SizeNode* node = node_of(ragged);
  const RaggednessPtr model = node != nullptr ? node->raggedness : traced_raggedness(ragged);
  const auto values = [&](const SymInt& size) { return values_or_number(size, model->lengths()); };
  if (!model->opaque()) {
    if (op == Arithmetic::Divide && is_ragged(a) && is_ragged(b)) {
      if (const auto times = common_quotient(on_host(values(a)), on_host(values(b)))) {
        return {*times};
      }
    }
    const auto as_node = [](const SymInt& size) {
      return is_ragged(size) ? size.toSymNode() : SizeNode::make(nullptr, 0, size.expect_int());
    };
    const SymInt result(static_cast<SizeNode&>(*as_node(a)).combine(op, as_node(b)));
    return {is_ragged(result) ? result : SymInt(*result.maybe_as_int())};
  }
  const bool is_plain =
      !model->has_holes() && (node == nullptr || (node->factor == 1 && node->shift == 0));
  // Where the total follows from the sizes, no graph has to read it from the lengths.
  std::optional<SymInt> rows;
  if (op <= Arithmetic::Multiply && is_ragged(a) != is_ragged(b)) {
    const SymInt& number = is_ragged(a) ? b : a;
    if (known_equal(number, op == Arithmetic::Multiply ? 1 : 0) &&
        (is_ragged(a) || op != Arithmetic::Subtract)) {
      return {ragged, model};
    }
    if (is_plain && op != Arithmetic::Subtract && TORCH_GUARD_OR_FALSE(number.sym_ge(0))) {
      rows = op == Arithmetic::Add ? model->row_count() + model->batch() * number
                                   : model->row_count() * number;
    }
  }
  const RaggednessPtr result = Raggedness::from_lengths(function_of(op)(values(a), values(b)), rows)
                                   ->in_groups(model->groups());
  const SymInt size = ragged_size(result);
  if (node_of(size) != nullptr) {
    static_cast<SizeNode*>(size.toSymNodeImplUnowned())->may_be_negative = true;
  } else {
    traced[size.toSymNode()->str()].may_be_negative = true;
  }
  return {size, result};
}

HeldSize ragged_product(SymIntArrayRef sizes) {
  SymInt regular = 1;
  std::optional<HeldSize> ragged;
  const auto times = [&](const SymInt& size) {
    ragged = is_ragged(ragged->size) || is_ragged(size)
                 ? combine_sizes(ragged->size, Arithmetic::Multiply, size)
                 : HeldSize{ragged->size * size};
  };
  for (const SymInt& size : sizes) {
    if (!is_ragged(size)) {
      regular *= size;
    } else if (ragged) {
      times(size);
    } else {
      ragged = {size};
    }
  }
  if (ragged) {
    times(regular);
  }
  return ragged.value_or(HeldSize{regular});
}

std::pair<RaggednessPtr, SymInt> factor_ragged(const SymInt& size) {
  if (const SizeNode* node = node_of(size)) {
    if (node->shift == 0 && node->factor > 0) {
      if (node->may_be_negative) {
        require_not_negative(node->raggedness->lengths());
      }
      return {node->raggedness, node->factor};
    }
    const Tensor lengths = node->values();
    require(to_check(lengths) >= 0,
            c10::str("the size ", size, " must not be negative, but is {0} for sequence {}"),
            {to_check(lengths)});
    return {Raggedness::from_lengths(lengths)->in_groups(node->raggedness->groups()), 1};
  }
  const RaggednessPtr found = traced_raggedness(size);
  if (std::exchange(traced[size.toSymNode()->str()].may_be_negative, false)) {
    require_not_negative(found->lengths());
  }
  return {found, 1};
}

RaggednessPtr raggedness_of(const SymInt& size, const RaggednessPtr& candidate) {
  if (candidate && node_of(size) == nullptr &&
      ragged_size(candidate).toSymNode()->str() == size.toSymNode()->str()) {
    return candidate;
  }
  const auto [raggedness, factor] = factor_ragged(size);
  return raggedness->scaled(factor);
}

} // namespace jagged
