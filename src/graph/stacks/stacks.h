// The weights of the layers that a loop runs over stay stacked between steps, as do their gradients
// and the optimizer's state. Tensors and tapes know nothing of it: only a Data is a row.
#pragma once

#include "graph/stacks/folding.h"

namespace podling::graph {

// Set once layers have been stacked. Other programs pay nothing.
inline std::atomic<bool> stacks_layers = false;

// Those of one device, whose lock guards it.
class Stacks {
 public:
  // The step as it should run.
  Step prepare(Step step);

 private:
  void release(Step& step);

  std::vector<StackRows> stacks_;
};

}  // namespace podling::graph
