#pragma once

#include "hlo/ir/fragment.h"
#include "hlo/ir/target.h"

namespace podling::passes {

// Grants the requests for the host's memory whose value does nothing but come back in the same
// program. XLA computes on no other, nor returns one, so those stay on the device.
void offload(hlo::Fragment& main, const hlo::Target& target);

}  // namespace podling::passes
