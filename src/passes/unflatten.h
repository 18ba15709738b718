#pragma once

#include "hlo/ir/fragment.h"

namespace podling::passes {

// PyTorch merges batch and sequence for a linear layer or a loss, and a merged dimension cannot
// hold the shardings of both. This keeps leading dimensions apart wherever the ops allow it.
hlo::Fragment unflatten(const hlo::Fragment& fragment);

}  // namespace podling::passes
