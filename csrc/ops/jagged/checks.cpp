// Checks on data, as ops, so that a traced graph makes them when it runs.
#include "ops/jagged/define.h"
#include "ops/jagged/sequences.h"

namespace jagged {
namespace {

// A validated int64 copy of the offsets.
Tensor checked_offsets(const Tensor& offsets, const OptionalTensor& lengths, SymInt rows, std::string op) {
  check_offsets_form(op, offsets, offsets.device());
  if (lengths) {
    check_index_vector(op, "lengths", *lengths, offsets.device());
    TORCH_CHECK(expect(lengths->sym_size(0).sym_eq(offsets.sym_size(0) - 1)), op, ": there must be one length fewer than offsets, but got ", lengths->sym_size(0), " lengths and ", offsets.sym_size(0), " offsets");
  }
  Tensor copy = new_like(offsets, at::kLong);
  if (is_opaque(copy)) {
    return copy;
  }
  const Tensor host = on_host(copy.copy_(offsets));
  if (lengths) {
    check_ascending(op, numbers(host), rows.expect_int());
    check_lengths(op, numbers(host), numbers(on_host(*lengths)), rows.expect_int());
  } else {
    check_packed(op, numbers(host), rows.expect_int());
  }
  return copy;
}

void substitute(std::string& text, const std::string& mark, int64_t number) {
  for (size_t at = text.find(mark); at != std::string::npos; at = text.find(mark, at)) {
    text.replace(at, mark.size(), std::to_string(number));
  }
}

// See require() in core/offsets.h.
Tensor check(const Tensor& holds, at::TensorList facts, std::string message, bool index_error) {
  if (is_opaque(holds)) {
    return at::empty({}, holds.options());
  }
  Tensor passed = holds.all();
  if (!passed.item<bool>()) {
    const auto index = holds.logical_not().flatten().nonzero()[0].item<int64_t>();
    substitute(message, "{}", index);
    for (size_t i = 0; i < facts.size(); ++i) {
      substitute(message, c10::str("{", i, "}"), facts[i].expand_as(holds).flatten()[index].item<int64_t>());
    }
    TORCH_CHECK_INDEX(!index_error, message);
    TORCH_CHECK(false, message);
  }
  return passed;
}

} // namespace

TORCH_LIBRARY_FRAGMENT(jagged, m) {
  define(m, prim::checked_offsets, "(Tensor offsets, Tensor? lengths, SymInt rows, str op) -> Tensor", checked_offsets);
  define(m, prim::check, "(Tensor holds, Tensor[] facts, str message, bool index_error) -> Tensor", check);
}

} // namespace jagged
