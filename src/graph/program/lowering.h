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

Lowered lower(const Step& step, const hlo::Target& target, const passes::Options& options = {});

}  // namespace podling::graph
