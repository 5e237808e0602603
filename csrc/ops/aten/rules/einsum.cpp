// einsum, as matmul and sum on two operands at a time.
#include "ops/aten/engine/align.h"
#include "ops/aten/engine/rule.h"
#include "ops/aten/engine/undecided.h"

#include <ATen/autocast_mode.h>

namespace jagged {
namespace {

// Letters, digits for the dims of an ellipsis, and kHiddenBatch.
using Labels = std::string;
constexpr char kHiddenBatch = '#';

bool has(const Labels& labels, char label) {
  return labels.find(label) != Labels::npos;
}

Labels filter(Labels labels, c10::function_ref<bool(char)> keep) {
  std::erase_if(labels, [&](char label) { return !keep(label); });
  return labels;
}

Labels united(const Labels& a, const Labels& b) {
  return a + filter(b, [&](char label) { return !has(a, label); });
}

struct Term {
  Tensor tensor;
  Labels labels;

  bool is_ragged_in(char label) const {
    return has(labels, label) &&
           is_ragged(tensor.sym_size(std::ssize(labels.substr(0, labels.find(label)))));
  }

  bool is_single_in(char label) const {
    return is_number(tensor.sym_size(static_cast<int64_t>(labels.find(label))), 1);
  }

  // With its dims in this order, and size 1 for the labels that it lacks.
  Tensor arranged(const Labels& order) const {
    Dims dims;
    for (const char label : filter(order, [&](char label) { return has(labels, label); })) {
      dims.push_back(static_cast<int64_t>(labels.find(label)));
    }
    Tensor result = tensor.permute(dims);
    for (int64_t d = 0; d < std::ssize(order); ++d) {
      result = has(labels, order[d]) ? result : result.unsqueeze(d);
    }
    return result;
  }

  Term summed_to(const Labels& kept) const {
    Dims dims;
    for (int64_t d = 0; d < std::ssize(labels); ++d) {
      if (!has(kept, labels[d])) {
        dims.push_back(d);
      }
    }
    return dims.empty() ? *this
                        : Term{tensor.sum(dims, false, tensor.scalar_type()),
                               filter(labels, [&](char label) { return has(kept, label); })};
  }
};

// Under autocast, the dense op sums products in the lower precision.
Tensor autocast(const Tensor& x) {
  const c10::DeviceType device = x.device().type();
  const bool casts = at::autocast::is_autocast_available(device) &&
                     at::autocast::is_autocast_enabled(device) && x.is_floating_point() &&
                     x.scalar_type() != at::kDouble;
  return casts ? x.to(at::autocast::get_autocast_dtype(device)) : x;
}

// One label from each group makes the matrices, a ragged one if there is one. The rest are
// broadcast.
Term contract(Term a, Term b, char batch, const Labels& kept) {
  // A label that is summed over leaves early, unless both have it with a size above 1.
  const Labels shared = filter(a.labels, [&](char label) {
    return has(b.labels, label) && !a.is_single_in(label) && !b.is_single_in(label);
  });
  a = a.summed_to(kept + shared);
  b = b.summed_to(kept + shared);
  const Labels all = filter(united(Labels(1, batch), united(a.labels, b.labels)),
                            [&](char label) { return has(a.labels + b.labels, label); });
  const auto is_ragged_label = [&](char label) {
    return a.is_ragged_in(label) || b.is_ragged_in(label);
  };
  const auto pick = [&](c10::function_ref<bool(char)> belongs, char none) {
    const Labels group = filter(all, [&](char label) { return label != batch && belongs(label); });
    const Labels ragged = filter(group, is_ragged_label);
    return !ragged.empty() ? ragged.back() : group.empty() ? none : group.back();
  };
  const char m = pick([&](char label) { return !has(b.labels, label); }, '<');
  const char n = pick([&](char label) { return !has(a.labels, label); }, '>');
  const char k = pick([&](char label) { return !has(kept, label); }, '=');
  const Labels outer =
      filter(all, [&](char label) { return label != m && label != n && label != k; });
  if (k == '=' || (m == '<' && n == '>')) {
    if (k == '=') {
      return Term{a.arranged(all) * b.arranged(all), all}.summed_to(kept);
    }
    // As in a matrix product, only the operands and the sum are rounded.
    const Tensor left = autocast(a.arranged(all));
    const Tensor right = autocast(b.arranged(all));
    const at::ScalarType dtype = at::result_type(left, right);
    Term sum = Term{cast(left, at::toOpMathType(dtype)) * right, all}.summed_to(kept);
    sum.tensor = cast(sum.tensor, dtype);
    return sum;
  }
  Term result{a.arranged(outer + m + k).matmul(b.arranged(outer + k + n)), outer + m + n};
  for (const char absent : {'>', '<'}) {
    if (const size_t d = result.labels.find(absent); d != Labels::npos) {
      result.tensor = result.tensor.squeeze(static_cast<int64_t>(d));
      result.labels.erase(d, 1);
    }
  }
  return result.summed_to(kept);
}

// A term with a hidden batch dim shows it, under the label that the others give theirs.
Term with_batch_label(const Term& term, char batch) {
  if (!has_hidden_batch(term.tensor)) {
    return term;
  }
  if (!has(term.labels, batch)) {
    return {batch_first(term.tensor), batch + term.labels};
  }
  const Alignment alignment("einsum", term.tensor.dim(),
                            BatchPosition::at(static_cast<int64_t>(term.labels.find(batch))),
                            structure_of(term.tensor).raggedness->batch());
  return {alignment.operand(term.tensor), united(Labels(1, batch), term.labels)};
}

// When no operand shows a batch, the result's first label may be that of a dense batch.
char guessed_batch(std::span<const Term> terms, char first) {
  SymInt size = 1, batch;
  bool is_new = true;
  for (const Term& term : terms) {
    const size_t dim = term.labels.find(first);
    if (is_jagged(term.tensor)) {
      batch = structure_of(term.tensor).raggedness->batch();
      is_new = is_new && dim == Labels::npos;
    } else if (dim != Labels::npos && known_equal(size, 1)) {
      size = term.tensor.sym_size(static_cast<int64_t>(dim));
    }
  }
  return guess_position({size}, batch, [&](int64_t) { return is_new; }).is_hidden() ? kHiddenBatch
                                                                                    : first;
}

// Replaces an ellipsis by the last `count` digits.
Labels spell_out(Labels labels, int64_t count) {
  const Labels digits = "0123456789";
  if (const size_t at = labels.find("..."); at != Labels::npos) {
    TORCH_CHECK(count >= 0 && count <= std::ssize(digits),
                "einsum: an ellipsis must stand for 0 to 10 dims, but stands for ", count, " in ",
                labels);
    labels.replace(at, 3, digits.substr(digits.size() - count));
  }
  return labels;
}

Results einsum(Call& call) {
  const Labels equation = filter(call[0].toStringRef(), [](char c) { return c != ' '; });
  const size_t arrow = equation.find("->");
  std::istringstream inputs(equation.substr(0, arrow));
  std::vector<Term> terms;
  Labels seen;
  char batch = kHiddenBatch;
  for (const Tensor& tensor : call[1].toTensorVector()) {
    Labels labels;
    std::getline(inputs, labels, ',');
    Term term{tensor, spell_out(labels, tensor.dim() - std::ssize(labels) + 3)};
    TORCH_CHECK(std::ssize(term.labels) == tensor.dim(),
                "einsum: expected a label for each dim of shape ", tensor.sym_sizes(),
                ", but got '", labels, "'");
    TORCH_CHECK_NOT_IMPLEMENTED(
        std::set(term.labels.begin(), term.labels.end()).size() == term.labels.size(),
        "einsum: a label may not repeat within an operand when any is jagged, but got '", labels,
        "'. Use diagonal");
    seen += term.labels;
    if (is_jagged(tensor) && !has_hidden_batch(tensor)) {
      const char own = term.labels[position_of(tensor).dim()];
      TORCH_CHECK(batch == kHiddenBatch || batch == own,
                  "einsum: jagged operands must share the label of their batch dim, but got '",
                  batch, "' and '", own, "'");
      batch = own;
    }
    terms.push_back(std::move(term));
  }
  TORCH_CHECK(inputs.eof() || inputs.peek() == EOF, "einsum: the equation ", equation,
              " names more than the ", terms.size(), " operands given");

  const std::set<char> distinct(seen.begin(), seen.end());
  const Labels sorted(distinct.begin(), distinct.end());
  const auto is_digit = [](char label) { return label >= '0' && label <= '9'; };
  Labels output =
      arrow != Labels::npos
          ? spell_out(equation.substr(arrow + 2), std::ranges::count_if(sorted, is_digit))
          : filter(sorted, [&](char label) {
              return is_digit(label) || std::ranges::count(seen, label) == 1;
            });
  for (const char label : output) {
    TORCH_CHECK(has(seen, label) && std::ranges::count(output, label) == 1,
                "einsum: each output label must appear once, and in an operand, but got '", label,
                "' in ", equation);
  }
  batch = batch == kHiddenBatch && !output.empty() ? guessed_batch(terms, output[0]) : batch;
  if (batch == kHiddenBatch) {
    output.insert(0, 1, kHiddenBatch);
  }

  for (Term& term : terms) {
    term = with_batch_label(term, batch);
  }
  Term result;
  for (size_t i = 0; i < terms.size(); ++i) {
    Labels kept = output + batch;
    for (const Term& later : std::span(terms).subspan(i + 1)) {
      kept += later.labels;
    }
    result = i == 0 ? terms[0] : contract(result, terms[i], batch, kept);
  }
  const Tensor tensor = result.summed_to(output).arranged(output);
  return batch == kHiddenBatch ? with_batch_at(tensor, BatchPosition::hidden()) : tensor;
}

const RuleTable kRules(
    "Matrix products",
    {{"einsum", einsum, "C", {.handling = Handling::Composite, .broadcasts = true}}});

} // namespace
} // namespace jagged
