// Under FSDP a product gathers its weight. Where the weight is far larger than the rows, as a
// language model's head is for a small batch, the weight stays and the rows come to it.
#pragma once

#include <array>

#include "passes/spmd/propagation.h"

namespace podling::passes {

// How the two operands and the result are then split. The same holds for the weight's gradient.
std::optional<std::array<Axes, 3>> around_stationary_weight(const Instruction& it,
                                                            const Propagation& propagation);

}  // namespace podling::passes
