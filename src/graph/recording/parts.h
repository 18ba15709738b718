// A step as several, which leave the tensors as if its tape had been cut between them.
#pragma once

#include "graph/recording/step.h"

namespace podling::graph {

// The ops that a program of the step would hold, in order. With `of_collectives`, only those that
// its collectives depend on.
std::vector<size_t> live_ops(const Step& step, bool of_collectives = false);

// Each of the ascending `cuts` is the first op of a part. Dead ops are in no part. A part's code
// depends on its own ops alone, so it selects one program whatever stands around it.
std::vector<Step> parts_of(const Step& step, std::span<const size_t> cuts);

// One part for each group of outputs that shares no op with another. The step must have no checks
// or collectives. No part takes over an input's memory.
std::vector<Step> independent_parts(const Step& step);

}  // namespace podling::graph
