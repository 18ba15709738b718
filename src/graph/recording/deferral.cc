#include "graph/recording/deferral.h"

#include <algorithm>

namespace podling::graph {

bool Deferral::add(const Step& step, Ref slot) {
  const Wiring wiring(step);
  std::map<Ref, MovedOp> chain;
  while (slot >= 0) {
    const size_t index = wiring.producer[slot];
    const hlo::Fragment& op = step.ops[index]->fragment;
    if (op.results.size() != 1 || !op.checks.empty() || op.communicates) return false;
    const std::span<const Ref> operands = wiring.operands[index];
    chain[slot] = {step.ops[index], {operands.begin(), operands.end()}};
    const int64_t count = hlo::product(op.results[0].shape);
    int64_t given = 0;
    for (const hlo::Type& type : op.parameters) {
      if (!type.shape.empty()) given += hlo::product(type.shape);
    }
    if (op.has(hlo::Form::kDot)) {
      if (given >= count) return false;  // keeping its operands would save nothing
      ops.merge(chain);
      return true;
    }
    if (given != count || hlo::product(op.parameters[0].shape) != count) return false;
    slot = operands[0];
  }
  return false;
}

bool has_loss_of(const Step& step, int64_t count) {
  return std::ranges::any_of(step.ops, [&](const OpPtr& op) {
    return op->name == "_log_softmax" && hlo::product(op->fragment.results[0].shape) == count;
  });
}

}  // namespace podling::graph
