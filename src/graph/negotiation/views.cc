#include "graph/negotiation/views.h"

#include <algorithm>

#include "graph/program/offsets.h"

namespace podling::graph {
namespace {

constexpr int64_t kUnshared = INT64_MAX;

// Calls visit(op, operands, collective) for each, with the first collective that depends on it.
void for_each_shared_view(const Step& step, const auto& visit) {
  const Wiring wiring(step);
  std::vector<int64_t> first;
  first.reserve(step.ops.size());
  int64_t count = 0;
  for (const OpPtr& op : step.ops) first.push_back(op->fragment.communicates ? count++ : kUnshared);
  for (size_t op = first.size(); op-- > 0;) {
    for (const Ref ref : wiring.operands[op]) {
      if (ref >= 0) first[wiring.producer[ref]] = std::min(first[wiring.producer[ref]], first[op]);
    }
  }
  for (size_t op = 0; op < first.size(); ++op) {
    if (step.ops[op]->slide && first[op] != kUnshared) visit(op, wiring.operands[op], first[op]);
  }
}

}  // namespace

std::vector<SharedView> shared_views(const Step& step) {
  std::vector<SharedView> views;
  for_each_shared_view(step, [&](size_t op, std::span<const Ref> operands, int64_t collective) {
    const auto offset = static_cast<int64_t>(step.inputs[~operands.back()].scalar.bits[0]);
    views.push_back({collective, offset, step.ops[op]->slide->is_aligned(offset)});
  });
  return views;
}

void let_offsets_move(Step& step, const std::vector<SharedView>& views) {
  size_t next = 0;
  for_each_shared_view(step, [&](size_t index, std::span<const Ref> operands, int64_t /*first*/) {
    const SharedView& view = views.at(next++);
    if (view.offset != kMoving) return;
    OpPtr& op = step.ops[index];
    op = intern((view.is_aligned ? op->slide->aligned() : op)->fragment, op->name);
    step.code[operands.data() - step.code.data() - 1] = op->id;
  });
}

}  // namespace podling::graph
