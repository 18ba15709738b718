// Rewrites a step so that its size does not depend on how many layers a loop runs over. Each bundle
// becomes one op, and a column that tensors hold becomes one input or output, a stack, whose rows
// are their Data. Whatever else wants a row slices it out.
#pragma once

#include "graph/recording/step.h"

namespace podling::graph {

// The values that are the rows of one stack.
using StackRows = std::vector<std::weak_ptr<Value>>;

// It needs the lock of the step's tape, as values that it only reads may become rows too. It adds
// the new stacks to `made`.
Step fold(Step step, std::vector<StackRows>& made);

}  // namespace podling::graph
