// Consecutive random draws count on the device, so that a step uploads only one counter.
#pragma once

#include "graph/recording/step.h"

namespace podling::graph {

// Gives the next draw's counter.
const OpPtr& next_counter();

// With a number of its own for each counter, so that no draw depends on another.
Step with_own_counters(Step step);

}  // namespace podling::graph
