#pragma once

#include "passes/passes.h"

namespace podling::passes {

// Grants the requests for the host's memory whose value does nothing but come back in the same
// program. XLA computes on no other, so those stay on the device. It says whether anything moves.
bool offload(hlo::Fragment& main, const hlo::Target& target, const Options& options);

// Fetches the parameters that lie in the host's memory, and sends such results there.
void offload_boundary(hlo::Module& module);

}  // namespace podling::passes
