#include "graph/recording/deferral.h"

#include <algorithm>

namespace podling::graph {

bool Deferral::add(const Step& step, Ref slot) {
  std::map<Ref, MovedOp> producers;
  step.for_each_op([&](size_t i, const hlo::Fragment& op, std::span<const Ref> refs, Ref first) {
    if (op.results.size() == 1 && op.checks.empty() && !op.communicates) {
      producers[first] = {step.ops[i], {refs.begin(), refs.end()}, first};
    }
  });
  std::vector<MovedOp> chain;
  while (producers.contains(slot)) {
    const MovedOp& last = chain.emplace_back(producers[slot]);
    const hlo::Fragment& op = last.op->fragment;
    const int64_t count = hlo::product(op.results[0].shape);
    int64_t given = 0;
    for (const hlo::Type& type : op.parameters) {
      if (!type.shape.empty()) given += hlo::product(type.shape);
    }
    if (op.has(hlo::Form::kDot)) {
      if (given >= count) return false;  // keeping its operands would save nothing
      for (const MovedOp& moved : chain) ops[moved.slot] = moved;
      return true;
    }
    if (given != count || hlo::product(op.parameters[0].shape) != count) return false;
    slot = last.operands[0];
  }
  return false;
}

bool has_loss_of(const Step& step, int64_t count) {
  return std::ranges::any_of(step.ops, [&](const OpPtr& op) {
    return op->name == "_log_softmax" && hlo::product(op->fragment.results[0].shape) == count;
  });
}

}  // namespace podling::graph
