#pragma once

#include <functional>

#include "graph/cache.h"
#include "graph/step.h"

namespace podling::graph {

// A step's code, compiled for one choice of outputs.
struct Program {
  struct Result {
    Ref slot;
    int32_t alias;
    int64_t bytes;
  };

  // The step's inputs that it takes; dead code reads the others.
  std::vector<size_t> inputs;
  std::vector<bool> aliased;  // for each of `inputs`
  std::vector<Result> results;
  // If there are any, a last result holds 0, or 1 + the index of the first that applies.
  std::vector<hlo::Complaint> complaints;
  std::unique_ptr<runtime::Executable> executable;

  // Whether it yields the step's outputs and little else.
  bool serves(const Step& step) const;
};
using ProgramPtr = std::shared_ptr<const Program>;

// Compiles the ops of `step` for which `only` is true, or all if it is empty.
ProgramPtr compile(const Step& step, runtime::Client& client, int device,
                   const std::vector<bool>& only = {});

// The programs of one device.
class ProgramCache {
 public:
  ProgramCache();
  ProgramPtr find(const Step& step);
  void insert(const Step& step, ProgramPtr program);

 private:
  Cache<std::vector<int32_t>, std::vector<ProgramPtr>> variants_;
};

// Shows `observer` the text of every program before it is compiled. It must not throw.
void observe_modules(std::function<void(const std::string&)> observer);

}  // namespace podling::graph
