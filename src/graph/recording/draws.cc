#include "graph/recording/draws.h"

#include <map>

#include "graph/cache.h"
#include "hlo/ops/ops.h"

namespace podling::graph {

const OpPtr& next_counter() {
  static const OpPtr& op =
      immortal<OpPtr>(make_op({{hlo::kU32, {}}}, [](const hlo::Values& x) { return x[0] + 1; }));
  return op;
}

Step with_own_counters(Step step) {
  std::map<Ref, Ref> numbers;  // by slot
  step.for_each_op([&](size_t op, const hlo::Fragment&, std::span<const Ref> given, Ref slot) {
    const auto operands =
        std::span(step.code).subspan(given.data() - step.code.data(), given.size());
    for (Ref& ref : operands) {
      if (const auto known = numbers.find(ref); known != numbers.end()) ref = known->second;
    }
    if (step.ops[op] != next_counter() || operands[0] >= 0 || step.inputs[~operands[0]].data)
      return;
    const uint64_t counter = (step.inputs[~operands[0]].scalar.bits[0] + 1) & UINT32_MAX;
    numbers[slot] = ~static_cast<Ref>(step.inputs.size());
    step.inputs.push_back({.scalar = {hlo::kU32, {counter}}});
  });
  return step;
}

}  // namespace podling::graph
