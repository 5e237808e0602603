#include "ops/aten/scope/op_facts.h"

#include "ops/aten/engine/rule.h"

namespace jagged {
namespace {

int64_t permuted(Call& call, int64_t dim, int64_t rank) {
  const Dims order = call.dims(rank, "dims");
  return std::ranges::find(order, dim) - order.begin();
}

int64_t swapped(Call& call, int64_t dim, int64_t rank) {
  const int64_t a = c10::maybe_wrap_dim(call[1].toInt(), rank);
  const int64_t b = c10::maybe_wrap_dim(call[2].toInt(), rank);
  return dim == a ? b : dim == b ? a : dim;
}

int64_t last_two_swapped(Call&, int64_t dim, int64_t rank) {
  return dim < rank - 2 ? dim : 2 * rank - 3 - dim;
}

int64_t reversed(Call&, int64_t dim, int64_t rank) {
  return rank - 1 - dim;
}

int64_t unknown(Call&, int64_t, int64_t) {
  return -1;
}

int64_t moved(Call& call, int64_t dim, int64_t rank) {
  const Dims from = call.dims(rank, "source"), to = call.dims(rank, "destination");
  if (const auto* found = std::ranges::find(from, dim); found != from.end()) {
    return to[found - from.begin()];
  }
  int64_t earlier = dim - std::ranges::count_if(from, [&](int64_t d) { return d < dim; });
  int64_t place = 0;
  while (std::ranges::count(to, place) > 0 || earlier-- > 0) {
    ++place;
  }
  return place;
}

// The names are of the form "name" for all overloads, or "name.overload".
const std::vector<std::pair<const char*, OpFacts>>& declared() {
  constexpr OpFacts::Arguments kFirstArgument = 1, kSecondArgument = 2;
  static const std::vector<std::pair<const char*, OpFacts>> table{
      {"empty_like full_like ones_like zeros_like new_empty new_empty_strided new_full new_ones "
       "new_zeros",
       {.templates = kFirstArgument}},
      {"reshape_as to.other type_as view_as", {.templates = kSecondArgument}},
      {"expand_as", {.templates = kSecondArgument, .adds_dims_in_front = true}},
      {"broadcast_tensors broadcast_to expand matmul repeat tile", {.adds_dims_in_front = true}},
      {"rand randint randn normal.float_float", {.drawing = Drawing::Sized}},
      {"rand_like randn_like randint_like. randint_like.low_dtype randint_like.generator "
       "randint_like.low_generator_dtype bernoulli.p bernoulli_.float cauchy_ exponential_ "
       "geometric_ log_normal_ normal_ random_ uniform_",
       {.drawing = Drawing::Like}},
      {"dropout dropout_", {.drawing = Drawing::Dropout}},
      {"alpha_dropout alpha_dropout_ feature_alpha_dropout feature_alpha_dropout_ feature_dropout "
       "feature_dropout_",
       {.drawing = Drawing::Decomposed}},
      {"permute", {.reordering = permuted}},
      {"swapaxes swapdims transpose.int", {.reordering = swapped}},
      {"adjoint mH mT", {.reordering = last_two_swapped}},
      {"matrix_H numpy_T t", {.reordering = reversed}},
      {"einsum tensordot", {.reordering = unknown}},
      {"moveaxis movedim", {.reordering = moved}},
      {"_has_compatible_shallow_copy_type", {.precedes_set_data = true}},
      {"gru lstm rnn_relu rnn_tanh", {.gives_states = true}},
  };
  return table;
}

OpFacts read_facts(const c10::OperatorHandle& op) {
  const c10::FunctionSchema& schema = op.schema();
  const std::string_view library = op.operator_name().getNamespace().value_or("");
  const std::string name = schema.name().substr(library.size() + 2);
  OpFacts facts;
  for (const auto& [names, line] : declared()) {
    if (library == "aten" &&
        (is_listed(name, names) || is_listed(name + "." + schema.overload_name(), names))) {
      facts = line;
    }
  }
  for (size_t i = 0; const c10::Argument& argument : schema.arguments()) {
    const bool is_written = argument.alias_info() != nullptr && argument.alias_info()->isWrite();
    if (i < facts.written.size()) {
      facts.written[i++] = is_written;
    }
    facts.has_statistics = facts.has_statistics || argument.name() == "running_mean";
  }
  if (facts.drawing == Drawing::None && op.hasTag(at::Tag::nondeterministic_seeded)) {
    facts.drawing = Drawing::Sample;
  }
  facts.adds_dims_in_front = facts.adds_dims_in_front || op.hasTag(at::Tag::pointwise);
  facts.changes_shape = op.hasTag(at::Tag::inplace_view);
  facts.is_collective = library.find("c10d") != std::string_view::npos;
  facts.is_like_rule =
      library == "jagged" && op.hasKernelForDispatchKey(c10::DispatchKey::PythonTLSSnapshot);
  return facts;
}

} // namespace

OpFacts facts_of(const c10::OperatorHandle& op) {
  // Only ATen's ops stay registered for good.
  thread_local std::unordered_map<c10::OperatorHandle, OpFacts> known;
  if (const auto found = known.find(op); found != known.end()) {
    return found->second;
  }
  const OpFacts facts = read_facts(op);
  if (op.operator_name().getNamespace() == "aten") {
    known.emplace(op, facts);
  }
  return facts;
}

} // namespace jagged
