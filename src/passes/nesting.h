// Moves the bodies of hlo/ops/control_flow.h into the regions of their loops and branches.
#pragma once

#include "hlo/ir/fragment.h"

namespace podling::passes {

bool has_markers(const hlo::Fragment& fragment);
hlo::Fragment nest(const hlo::Fragment& fragment);

}  // namespace podling::passes
