// Cuts what varies from what does not, so that a metric of a new size does not compile the model
// again. It sees only the steps that have no program, and costs the others nothing.
#pragma once

#include "graph/program/stretches.h"

namespace podling::graph {

class Splitter {
 public:
  Splitter();
  // The steps to run in its place, or none if it should be compiled as it is.
  std::vector<Step> split(const Step& step);
  // Of the step that it has just left as it is.
  void note_program(uint64_t number);
  void note_reuse(uint64_t program);

 private:
  // The steps that have had the same live ops.
  struct Forms {
    std::vector<std::pair<uint64_t, size_t>> whole;  // the digest of each, and its length
    Streak streak;
  };

  bool has_varying_dead_ops(const Step& step, uint64_t live_digest);

  // Replicas must cut alike what their collectives depend on, so that has a history of its own.
  enum History : uint8_t { kAlone, kUpToCollectives, kWithCollectives };
  std::array<StretchHistory, 3> histories_;
  Cache<uint64_t, std::shared_ptr<Forms>, std::hash<uint64_t>> forms_;
};

}  // namespace podling::graph
