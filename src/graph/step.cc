#include "graph/step.h"

#include <numeric>

namespace podling::graph {

hlo::Values Step::replay(const hlo::Values& input_values, const std::vector<bool>& only) const {
  hlo::Values slots;
  for_each_op([&](size_t index, const hlo::Fragment& op, std::span<const Ref> refs, Ref first) {
    if (!only.empty() && !only[index]) {
      slots.resize(first + op.results.size());
      return;
    }
    hlo::Values operands;
    for (const Ref ref : refs) operands.push_back(ref < 0 ? input_values[~ref] : slots[ref]);
    for (hlo::Value& result : hlo::Builder::current().paste(op, operands)) {
      slots.push_back(std::move(result));
    }
  });
  return slots;
}

std::vector<size_t> Step::components() const {
  std::vector<size_t> parent(ops.size());
  std::iota(parent.begin(), parent.end(), 0);
  const auto root = [&](size_t op) {
    while (parent[op] != op) op = parent[op] = parent[parent[op]];
    return op;
  };
  std::vector<size_t> producer;
  for_each_op([&](size_t index, const hlo::Fragment& op, std::span<const Ref> refs, Ref first) {
    for (const Ref ref : refs) {
      if (ref < 0) continue;
      const size_t a = root(index);
      const size_t b = root(producer[ref]);
      parent[std::max(a, b)] = std::min(a, b);
    }
    producer.resize(first + op.results.size(), index);
  });
  for (size_t op = 0; op < parent.size(); ++op) parent[op] = root(op);
  return parent;
}

}  // namespace podling::graph
