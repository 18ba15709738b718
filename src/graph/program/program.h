#pragma once

#include <functional>

#include "graph/program/recipe.h"

namespace podling::graph {

// A step's code, compiled for one choice of outputs.
struct Program {
  struct Result {
    Ref slot;
    int32_t alias;
    Step::Undo undo;
    int64_t bytes;
    bool offloaded;
    hlo::ShardingPtr sharding = nullptr;
  };

  // The step's inputs that it takes; dead code reads the others. One past them all is the status
  // of the program before.
  std::vector<size_t> inputs;
  std::vector<bool> aliased;  // for each of `inputs`
  std::vector<Result> results;
  bool has_status = false;                    // as a last result; see undo.h
  std::vector<hlo::DeviceAssert> assertions;  // of its checks
  std::shared_ptr<const runtime::Executable> executable;
  // Set if all the others take part in running it. Theirs must be equal.
  std::optional<Fingerprint> fingerprint;
  uint64_t number = 0;  // its recipe's
  uint64_t hash = 0;    // of its text
  int64_t text_bytes = 0;

  // Whether it yields the step's outputs and little else.
  bool serves(const Step& step) const;

  // Calls visit(index, data) for each result that the step wants.
  template <typename Visit>
  void for_each_output(const Step& step, Visit visit) const {
    // Both lists ascend by slot, and the results include the outputs.
    auto output = step.outputs.begin();
    for (size_t i = 0; i < results.size() && output != step.outputs.end(); ++i) {
      if (output->slot == results[i].slot) visit(i, *(output++)->data);
    }
  }
};
using ProgramPtr = std::shared_ptr<const Program>;

ProgramPtr compile(const Step& step, Recipe& recipe);

// Whether this is XLA's report that a program does not fit in the device's memory.
bool is_out_of_memory(std::string message);

// Shows `observer` the text of every program before it is compiled. It must not throw.
void observe_modules(std::function<void(const std::string&)> observer);

}  // namespace podling::graph
