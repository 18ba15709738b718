// From a step to the program that a target's compiler takes. It needs no device.
#pragma once

#include "graph/program/program.h"
#include "passes/passes.h"

namespace podling::graph {

struct Lowered {
  hlo::Module module;
  Program program;  // without an executable
  passes::Report report;
};

// Of the ops of `step` for which `only` is true, or of all if it is empty.
Lowered lower(const Step& step, const hlo::Target& target, const passes::Options& options = {},
              const std::vector<bool>& only = {});

}  // namespace podling::graph
