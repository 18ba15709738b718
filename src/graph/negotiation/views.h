// As constants, offsets that differ between replicas would give each another program.
#pragma once

#include "graph/negotiation/messages.h"
#include "graph/recording/step.h"

namespace podling::graph {

std::vector<SharedView> shared_views(const Step& step);
// Has the step take the offsets that are kMoving at run time. There is an entry for each view.
void let_offsets_move(Step& step, const std::vector<SharedView>& views);

}  // namespace podling::graph
