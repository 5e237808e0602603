// Which rule serves each ATen overload. The tables are read at the first use, when all exist.
#pragma once

#include "ops/aten/engine/rule.h"

namespace jagged {

struct Entry {
  const char* family;
  const Rule* rule;
  std::optional<c10::OperatorHandle> plain; // set for an in-place or out= form that follows from it
};

const std::unordered_map<c10::OperatorHandle, Entry>& rule_entries();

// Null for an op with no rule. Another library's op has one if it is tagged as pointwise.
const Entry* entry_of(const c10::OperatorHandle& op);

// The same among the tables of the family kInScope.
const Entry* scope_entry_of(const c10::OperatorHandle& op);

// Mistakes in these tables: an op that is unknown or listed twice, or facts that do not fit its
// schema.
std::vector<std::string> table_faults(const std::vector<const RuleTable*>& tables);

} // namespace jagged
