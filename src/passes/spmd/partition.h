#pragma once

#include "passes/passes.h"

namespace podling::passes {

// Lowers the composites, and adds the constraints that leave XLA's partitioner no costly choice:
// activations keep the batch's axes, and of a table only the rows that are looked up move.
Report partition(hlo::Module& module, const hlo::Target& target, const Options& options);

}  // namespace podling::passes
