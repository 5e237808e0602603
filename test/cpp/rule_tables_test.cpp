#include "ops/aten/engine/registry.h"

#include <gtest/gtest.h>

namespace jagged {
namespace {

using Faults = std::vector<std::string>;

// Once the registry has been read, a new table adds no rules.
Faults faults_of(std::vector<Rule> rules) {
  rule_entries();
  const RuleTable table("Test", std::move(rules));
  return table_faults({&table});
}

TEST(RuleTables, HaveNoFaults) {
  EXPECT_EQ(table_faults(RuleTable::all()), Faults());
  EXPECT_EQ(table_faults(RuleTable::all(/*in_scope=*/true)), Faults());
}

TEST(RuleTables, MayNotNameAnUnknownOp) {
  EXPECT_EQ(faults_of({{"sin sinn", decompose, "C", kOwn}}), Faults{"sinn is not an ATen op"});
  EXPECT_EQ(faults_of({{"sum.dims", decompose, "C", kOwn}}), Faults{"sum.dims is not an ATen op"});
}

TEST(RuleTables, MayNotNameAnOpTwice) {
  EXPECT_EQ(faults_of({{"sin", decompose, "C", kOwn}, {"cos sin", decompose, "C", kOwn}}),
            Faults{"sin is listed twice"});
}

TEST(RuleTables, MustDeclareTheDimsThatAnOpHas) {
  EXPECT_EQ(faults_of({{"select.int", decompose, "C", kElementwise}}),
            Faults{"aten::select.int does not declare its argument dim"});
  EXPECT_EQ(faults_of({{"sin", decompose, "C", kAlongDim}}), Faults{"sin has no argument dim"});
}

} // namespace
} // namespace jagged
