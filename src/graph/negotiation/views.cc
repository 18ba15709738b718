#include "graph/negotiation/views.h"

#include "graph/program/offsets.h"

namespace podling::graph {

std::vector<SharedView> shared_views(const Step& step) {
  const auto [shared, others] = live_views(step);
  std::vector<SharedView> views;
  views.reserve(shared.size());
  for (const View& view : shared) {
    const int64_t offset = offset_in(step, view.input);
    views.push_back({view.collective, offset, view.slide->is_aligned(offset)});
  }
  return views;
}

void let_offsets_move(Step& step, const std::vector<SharedView>& views) {
  const auto [shared, others] = live_views(step);
  for (size_t i = 0; i < shared.size(); ++i) {
    if (views.at(i).offset != kMoving) continue;
    OpPtr& op = step.ops[shared[i].op];
    op = intern((views[i].is_aligned ? op->slide->aligned() : op)->fragment, op->name);
    step.code[shared[i].operands - step.code.data() - 1] = op->id;
  }
}

}  // namespace podling::graph
