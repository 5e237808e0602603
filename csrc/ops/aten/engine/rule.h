// A rule is what an ATen op does on jagged tensors. Each file in ../rules lists its own in a table.
#pragma once

#include "ops/aten/engine/call.h"

namespace jagged {

using RuleFunction = Results (*)(Call&);

// Who deals with a batch dim that is not first; see align.h.
enum class Handling : uint8_t {
  Aligned, // The engine brings it to the front, and back in the results.
  Layer,   // It must be first, and the op treats each item of dim 0 alone. It may also be hidden.
  Batch,   // It must be first, and the op may mix the items of dim 0.
  Own,     // The rule places it, as the operands come.
  // These also take a list of lists as it is; see lists.h.
  Values,    // The rule works on the values, and keeps the structure.
  Composite, // It only calls other ops.
  Layout,    // It gives the same values another structure.
  Query,     // It gives a fact that does not depend on which dim is the batch.
};

// What the engine must know about an op's arguments. Each list holds argument names separated by
// spaces, and an overload need not have them all. A tensor that no list names is an operand:
// operands broadcast against each other, aligned at their last dims.
struct Facts {
  Handling handling = Handling::Batch;
  // The arguments that name dims of the operands.
  const char* dims = "";
  // Whether a result with fewer dims than the operands has lost the named ones. If a call names
  // none, the rule gets its operands as they are.
  bool drops_dims = false;
  // Tensors whose dims have nothing to do with the batch, such as a layer's parameters.
  const char* weights = "";
  // Tensors that give only a dtype or a device.
  const char* templates = "";
  // How many last dims the op works on together. The batch must not be among them.
  int64_t (*last_dims)(Call&) = nullptr;
  // It compares its operands, so that dim 1 after a ragged dim 0 may be the batch, as in a mask.
  bool compares = false;
  // A batch of one sequence serves all of another operand's. Aligned ops that name no dim always
  // broadcast so.
  bool broadcasts = false;
  // For a list of lists, unless the op is Aligned and leaves the batch and the outer level alone.
  Results (*on_lists)(Call&, RuleFunction usual) = nullptr;

  // The rest are for a view op whose result may be dense; see marked.h.
  // That result holds all the elements in order.
  bool flattens = false;
  // Whether dense code would get a view where this result is a copy. Null says that it always does.
  bool (*views_if_dense)(const Tensor& x, const Tensor& result) = nullptr;
  // Writes a value where the call finds its result in x, at less than the cost of all of x, if it
  // can.
  bool (*put)(Call&, const Tensor& x, const Tensor& value) = nullptr;

  constexpr bool takes_any_structure() const { return handling > Handling::Own; }
  constexpr Facts with(Results (*rule)(Call&, RuleFunction)) const {
    Facts facts = *this;
    facts.on_lists = rule;
    return facts;
  }
};

template <int64_t kCount>
int64_t last(Call&) {
  return kCount;
}

constexpr Facts kElementwise{.handling = Handling::Aligned};
constexpr Facts kAlongDim{.handling = Handling::Aligned, .dims = "dim"};
constexpr Facts kDropsDim{.handling = Handling::Aligned, .dims = "dim", .drops_dims = true};
constexpr Facts kOnMatrices{.handling = Handling::Aligned, .last_dims = last<2>};
constexpr Facts kLayer{.handling = Handling::Layer,
                       .weights = "weight bias running_mean running_var"};
constexpr Facts kAcrossBatch{.handling = Handling::Batch, .weights = "weight bias"};
constexpr Facts kOwn{.handling = Handling::Own};
constexpr Facts kOnValues{.handling = Handling::Values};
constexpr Facts kComposite{.handling = Handling::Composite};
constexpr Facts kLayout{.handling = Handling::Layout};
constexpr Facts kQuery{.handling = Handling::Query};

// The names in a list, and whether one is among them.
std::vector<std::string_view> names_in(std::string_view list);
bool is_listed(std::string_view name, std::string_view list);

struct Rule {
  // The names of the ops, separated by spaces. A bare name takes all its overloads, and "name."
  // only the default one. "name*" takes all names with that prefix. In-place and out= forms follow
  // from the plain one unless they are listed. One of our own ops has "jagged::" before its name.
  const char* ops;
  RuleFunction function;
  // For docs/operators.md: one letter, or three for the batch dim, a ragged dim and a regular dim.
  // K kernel, D dense op on the values, V view, C other rules, L a dense call for each length, F
  // the fallback, - an error.
  const char* method;
  Facts facts;
};

// The family of the rules that a scope tries first. Their operands are dense or hide their batch.
inline constexpr const char* kInScope = "In a scope";

// A static object of this type adds its rules. The first rule also takes every op that has `tag`.
struct RuleTable {
  RuleTable(const char* family, std::vector<Rule> rules, std::optional<at::Tag> tag = std::nullopt);
  RuleTable(const RuleTable&) = delete;
  RuleTable& operator=(const RuleTable&) = delete;
  ~RuleTable();

  // Those of the family kInScope, or all the others.
  static std::vector<const RuleTable*> all(bool in_scope = false);

  const char* family;
  std::vector<Rule> rules;
  std::optional<at::Tag> tag;
};

} // namespace jagged
