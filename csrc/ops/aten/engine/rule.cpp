#include "ops/aten/engine/rule.h"

namespace jagged {
namespace {

std::vector<const RuleTable*>& tables() {
  static std::vector<const RuleTable*> list;
  return list;
}

} // namespace

std::vector<std::string_view> names_in(std::string_view list) {
  std::vector<std::string_view> names;
  while (!list.empty()) {
    const size_t length = names.emplace_back(list.substr(0, list.find(' '))).size();
    list.remove_prefix(std::min(length + 1, list.size()));
  }
  return names;
}

bool is_listed(std::string_view name, std::string_view list) {
  return list.find(name) != std::string_view::npos && std::ranges::count(names_in(list), name) > 0;
}

RuleTable::RuleTable(const char* name, std::vector<Rule> lines, std::optional<at::Tag> also)
    : family(name), rules(std::move(lines)), tag(also) {
  tables().push_back(this);
}

RuleTable::~RuleTable() {
  std::erase(tables(), this);
}

std::vector<const RuleTable*> RuleTable::all(bool in_scope) {
  std::vector<const RuleTable*> chosen = tables();
  std::erase_if(chosen, [&](const RuleTable* table) {
    return (std::string_view(table->family) == kInScope) != in_scope;
  });
  return chosen;
}

} // namespace jagged
