#include "hlo/ir/fragment.h"

#include <algorithm>

namespace podling::hlo {

std::vector<Type> types_of(const Values& values) {
  std::vector<Type> types;
  types.reserve(values.size());
  for (const Value& value : values) types.push_back(value.type);
  return types;
}

Rule rule_of(const Instruction& instruction) {
  const Operation& operation = *instruction.operation;
  if (!operation.rule.results.empty()) return operation.rule;
  if (operation.form != Form::kElementwise && operation.form != Form::kConstraint) return {};
  const Ints dims = range(instruction.results[0].rank());
  return {std::vector(instruction.operands.size(), dims), {dims}};
}

bool Fragment::has(Form form) const {
  return std::ranges::find(instructions, form, &Instruction::form) != instructions.end();
}

}  // namespace podling::hlo
