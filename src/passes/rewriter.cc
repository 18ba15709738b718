#include "passes/rewriter.h"

namespace podling::passes {

Rewriter::Rewriter(const Fragment& fragment) : fragment_(fragment), values_(fragment.id_count) {
  require(fragment.checks.empty(), "checks must become a status before a program is rewritten");
  for (const Value& old : parameters_of(fragment)) values_[old.id] = builder_.parameter(old.type);
}

Values Rewriter::begin(const Instruction& instruction) {
  builder_.set_location(instruction.location);
  Values operands;
  operands.reserve(instruction.operands.size());
  for (const Value& old : instruction.operands) operands.push_back(values_[old.id]);
  return operands;
}

void Rewriter::keep(const Instruction& instruction, Values operands) {
  replace(instruction,
          builder_.copy(instruction, std::move(operands), types_of(instruction.results)));
}

void Rewriter::replace(const Instruction& instruction, const Values& results) {
  for (size_t i = 0; i < instruction.results.size(); ++i) {
    values_[instruction.results[i].id] = results.at(i);
  }
}

Values Rewriter::results() const {
  Values results;
  for (const int32_t id : fragment_.result_ids) results.push_back(values_[id]);
  return results;
}

DefUse::DefUse(const Fragment& fragment)
    : definition(fragment.id_count), users(fragment.id_count), is_result(fragment.id_count) {
  for (const Instruction& instruction : fragment.instructions) {
    for (const Value& operand : instruction.operands) users[operand.id].push_back(&instruction);
    for (const Value& result : instruction.results) definition[result.id] = &instruction;
  }
  for (const int32_t id : fragment.result_ids) is_result[id] = true;
}

Value DefUse::before(Value x, bool (*crosses)(const Instruction&)) const {
  while (definition[x.id] != nullptr && crosses(*definition[x.id]))
    x = definition[x.id]->operands[0];
  return x;
}

Values parameters_of(const Fragment& fragment) {
  Values values;
  for (const Type& type : fragment.parameters) {
    values.push_back({static_cast<int32_t>(values.size()), type});
  }
  return values;
}

}  // namespace podling::passes
