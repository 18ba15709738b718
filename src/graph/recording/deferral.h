// A training loop often holds the logits without ever reading them. Were they a result of the step,
// it could not compute its loss in chunks. So the ops that give them move to the next tape, where
// they run only if something wants them.
#pragma once

#include "graph/recording/step.h"

namespace podling::graph {

struct Deferral {
  struct MovedOp {
    OpPtr op;
    std::vector<Ref> operands;
  };

  // Adds the ops that give a held slot, if those are a product and then only casts and views.
  bool add(const Step& step, Ref slot);

  std::map<Ref, MovedOp> ops;  // by the slot of their one result
};

// Whether the step takes the log-softmax of so many elements.
bool has_loss_of(const Step& step, int64_t count);

}  // namespace podling::graph
