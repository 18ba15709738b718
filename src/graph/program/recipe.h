#pragma once

#include "graph/recording/step.h"
#include "passes/passes.h"

namespace podling::graph {

// A step that must be compiled, as diagnostics see it. It holds no data.
struct Recipe {
  struct Input {
    hlo::Type type;
    hlo::ShardingPtr sharding;
    bool is_scalar;
  };

  Recipe(const Step& step, int device, std::string cause);

  // Counts the process's compiles from 1. The program gets this number.
  const uint64_t number;
  const int device;
  // What cut the step, and the name of the region that it was recorded in.
  const std::string cause;
  std::string region;
  Step body;  // without inputs and outputs
  std::vector<Input> inputs;
  std::vector<Ref> outputs;

  // These may be read once `compiled` is set.
  std::string module;
  hlo::Signature signature;
  std::vector<passes::Report::Decline> declines;
  std::string kernel_failure;      // why it had to be compiled again without the platform's kernels
  bool has_slow_products = false;  // large ones, in more than one bfloat16 pass
  std::atomic<bool> compiled = false;
};
using RecipePtr = std::shared_ptr<Recipe>;

}  // namespace podling::graph
