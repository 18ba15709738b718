// What becomes of the outputs of a step whose program could not be compiled or started. Each tensor
// gets what it held before the forward pass, which for the first step may have to be computed.
#pragma once

#include "graph/recording/step.h"

namespace podling::graph {

struct Recovery {
  // With `undoes_all`, no op of the step may change a tensor.
  Recovery(const Step& failed, bool is_out_of_memory, bool undoes_all);

  size_t first_undone = 0;  // of the failed step's ops
  // Each output is in one of these three.
  std::vector<std::pair<DataPtr, Step::Input>> restored;
  Step computed;
  std::vector<DataPtr> lost;
};

// Gives `output` the elements of `input`. False if a program has consumed those.
bool restore(Data& output, const Step::Input& input, const DeviceGroup& group);

}  // namespace podling::graph
