#include "ops/aten/engine/registry.h"

#include <set>

namespace jagged {
namespace {

using c10::OperatorHandle;

bool is_out_form(const c10::FunctionSchema& schema) {
  return std::ranges::any_of(schema.arguments(), &c10::Argument::is_out);
}

// Whether `form` takes the arguments of `plain`, apart from its outputs.
bool same_inputs(const c10::FunctionSchema& form, const c10::FunctionSchema& plain) {
  const auto inputs =
      std::span(form.arguments())
          .first(std::ranges::count(form.arguments(), false, &c10::Argument::is_out));
  return !is_out_form(plain) &&
         std::ranges::equal(inputs, plain.arguments(),
                            [](const auto& a, const auto& b) { return *a.type() == *b.type(); });
}

class Registry {
 public:
  std::unordered_map<OperatorHandle, Entry> entries;
  std::vector<std::string> faults;

  explicit Registry(const std::vector<const RuleTable*>& tables) {
    std::vector<OperatorHandle> ops;
    auto& dispatcher = c10::Dispatcher::singleton();
    for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
      if (const auto op = dispatcher.findSchema(name); op && name.name.starts_with(kNamespace)) {
        overloads_[name.name.substr(kNamespace.size())].push_back(ops.emplace_back(*op));
      } else if (op && name.name.starts_with("jagged::")) {
        overloads_[name.name].push_back(*op);
      }
    }
    // An overload that is listed by its own name wins over the bare name, and that over a tag.
    for (const bool exact : {true, false}) {
      for (const RuleTable* table : tables) {
        for (const Rule& rule : table->rules) {
          add_listed({table->family, &rule}, exact);
        }
      }
    }
    for (const RuleTable* table : tables) {
      for (const OperatorHandle& op : ops) {
        if (table->tag && op.hasTag(*table->tag) && !is_out_form(op.schema())) {
          entries.try_emplace(op, table->family, &table->rules.front());
        }
      }
    }
    std::ranges::for_each(ops, [&](const OperatorHandle& op) { add_if_form(op); });
  }

 private:
  static constexpr std::string_view kNamespace = "aten::";

  std::vector<OperatorHandle> ops_named(std::string_view pattern) {
    if (!pattern.ends_with('*')) {
      return overloads_[std::string(pattern)];
    }
    pattern.remove_suffix(1);
    std::vector<OperatorHandle> ops;
    for (const auto& [name, overloads] : overloads_) {
      if (name.starts_with(pattern)) {
        std::ranges::copy(overloads, std::back_inserter(ops));
      }
    }
    return ops;
  }

  void add_listed(const Entry& entry, bool exact) {
    for (const std::string_view word : names_in(entry.rule->ops)) {
      const size_t dot = word.find('.');
      if (exact != (dot != std::string::npos)) {
        continue;
      }
      bool known = false;
      for (const OperatorHandle& op : ops_named(word.substr(0, dot))) {
        if (exact ? op.schema().overload_name() == word.substr(dot + 1)
                  : !is_out_form(op.schema())) {
          entries.try_emplace(op, entry);
          known = true;
        }
      }
      if (!known || !listed_.insert(word).second) {
        faults.push_back(c10::str(word, known ? " is listed twice" : " is not an ATen op"));
      }
    }
  }

  void add_if_form(const OperatorHandle& op) {
    std::string name = op.schema().name().substr(kNamespace.size());
    if (name.ends_with('_') && !name.ends_with("__") && !op.hasTag(at::Tag::inplace_view)) {
      name.pop_back();
    } else if (!is_out_form(op.schema())) {
      return;
    }
    for (const OperatorHandle& plain : overloads_[name]) {
      const auto found = entries.find(plain);
      if (found != entries.end() && same_inputs(op.schema(), plain.schema())) {
        entries.try_emplace(op, found->second.family, found->second.rule, plain);
        return;
      }
    }
  }

  std::unordered_map<std::string, std::vector<OperatorHandle>> overloads_;
  std::set<std::string_view> listed_;
};

} // namespace

const std::unordered_map<OperatorHandle, Entry>& rule_entries() {
  static const Registry registry(RuleTable::all());
  return registry.entries;
}

const Entry* entry_of(const OperatorHandle& op) {
  if (const auto found = rule_entries().find(op); found != rule_entries().end()) {
    return &found->second;
  }
  static const Entry pointwise = [] {
    const auto tables = RuleTable::all();
    const RuleTable* table =
        *std::ranges::find(tables, std::optional(at::Tag::pointwise), &RuleTable::tag);
    return Entry{table->family, &table->rules.front()};
  }();
  return op.hasTag(at::Tag::pointwise) && !op.schema().is_mutable() ? &pointwise : nullptr;
}

const Entry* scope_entry_of(const OperatorHandle& op) {
  static const Registry registry(RuleTable::all(/*in_scope=*/true));
  const auto found = registry.entries.find(op);
  return found != registry.entries.end() ? &found->second : nullptr;
}

std::vector<std::string> table_faults(const std::vector<const RuleTable*>& tables) {
  Registry registry(tables);
  std::map<const Rule*, std::set<std::string_view>> arguments;
  for (const auto& [op, entry] : registry.entries) {
    const Facts& facts = entry.rule->facts;
    for (const c10::Argument& argument : op.schema().arguments()) {
      arguments[entry.rule].insert(argument.name());
      if (facts.handling == Handling::Aligned && argument.name().starts_with("dim") &&
          !is_listed(argument.name(), facts.dims)) {
        registry.faults.push_back(
            c10::str(op.operator_name(), " does not declare its argument ", argument.name()));
      }
    }
  }
  for (const auto& [rule, known] : arguments) {
    for (const std::string_view name : names_in(rule->facts.dims)) {
      if (!known.contains(name)) {
        registry.faults.push_back(c10::str(rule->ops, " has no argument ", name));
      }
    }
  }
  return registry.faults;
}

} // namespace jagged
