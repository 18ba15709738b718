#include "graph/stacks/stacks.h"

#include <algorithm>

namespace podling::graph {
namespace {

bool has_stacks(const Step& step) {
  const auto is_row = [](const Step::Input& it) { return it.data && it.data->row.stack; };
  const auto is_stacking = [](const OpPtr& op) {
    return op->name == "stack_each" || op->name == "unstack";
  };
  return std::ranges::any_of(step.inputs, is_row) || std::ranges::any_of(step.ops, is_stacking);
}

}  // namespace

// Replicas agree on their steps as they were recorded, so those stay so.
Step Stacks::prepare(Step step) {
  if (!stacks_layers) return step;
  release(step);
  if (step.group->mode() == Mode::kReplicas || !has_stacks(step)) return step;
  return fold(std::move(step), stacks_);
}

// Once a row is gone, the others are copied out, or one logged gradient would keep all layers'.
// It goes by values, which live equally long on all hosts, and a Data does not.
void Stacks::release(Step& step) {
  std::erase_if(stacks_, [&](const StackRows& rows) {
    if (std::ranges::none_of(rows, &std::weak_ptr<Value>::expired)) return false;
    for (const std::weak_ptr<Value>& row : rows) {
      const ValuePtr value = row.lock();
      if (!value || value->data->failure()) continue;
      const DataPtr& copy = step.copies.emplace_back(std::make_shared<Data>(value->data->type));
      copy->place(value->data->sharding().value_or(nullptr));
      copy->copy_from({std::exchange(value->data, copy)});
    }
    return true;
  });
}

}  // namespace podling::graph
