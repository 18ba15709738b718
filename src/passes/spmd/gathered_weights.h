#pragma once

#include <map>

#include "hlo/ir/target.h"
#include "passes/spmd/propagation.h"

namespace podling::passes {

// What becomes of the weights, by id, that products gather.
struct GatheredWeights {
  // Those that several products would each gather, with the axes that they have once gathered. It
  // is empty unless a device has room to keep all of them for the whole step.
  std::map<int32_t, Axes> kept;
  // For a product, an earlier one that its gather must wait for. XLA's GPU scheduler would else
  // gather all weights first. It is empty if a device has room for that.
  std::map<const Instruction*, const Instruction*> awaited;
};

GatheredWeights plan_gathers(const Fragment& main, const Propagation& propagation,
                             const Target& target, bool may_keep);

}  // namespace podling::passes
