#pragma once

#include "aten/dispatch/inference.h"
#include "graph/recording/op.h"

namespace podling::aten {

// Everything needed to record a call whose signature has been seen.
struct Plan {
  struct Result : Layout {
    int slot = -1;  // among the op's results; -1 if it has no elements
  };
  struct Update {
    size_t tensor;
    int slot;
  };

  // If set, the call runs on the CPU, for this reason, and the rest is unused.
  std::optional<std::string> fallback;
  // The lowering has failed without declining. Unless the CPU refuses the call, that is a bug.
  bool has_failed = false;
  graph::OpPtr op;  // null if there is nothing to compute
  std::vector<ops::Source> sources;
  int draws = 0;
  std::vector<Result> results;
  std::vector<Update> updates;
};
using PlanPtr = std::shared_ptr<const Plan>;

// For a new signature it is slow, and may run Python: hold no engine lock.
PlanPtr plan_for(const Route& route, const Signature& signature,
                 c10::ArrayRef<c10::IValue> arguments);
// A plan to run on the CPU is kept only once the CPU has taken the call, as that may have been
// refused for a run-time number that the next one will not have.
void keep_plan(const Signature& signature, PlanPtr plan);

}  // namespace podling::aten
