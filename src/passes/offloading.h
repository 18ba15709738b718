#pragma once

#include "passes/passes.h"

namespace podling::passes {

// Grants the requests for the host's memory whose value does nothing but come back in the same
// program. XLA computes on no other, nor returns one, so those stay on the device. It says whether
// anything moves.
bool offload(hlo::Fragment& main, const hlo::Target& target, const Options& options);

}  // namespace podling::passes
