// A linear layer with cross entropy that never holds all the logits. The product, everything that
// is computed row by row from it, and the products of the backward pass become one loop over chunks
// of rows. Nothing is computed twice, and the loss may have any formula.
#pragma once

#include "hlo/ir/module.h"
#include "hlo/ir/target.h"

namespace podling::passes {

// Whether its result would be large logits, were it all on one device.
bool is_large_product(const hlo::Instruction& it, const hlo::Target& target);

// False if there is none, as when the program returns the logits, or mixes their rows.
bool chunk_one_loss(hlo::Module& module, const hlo::Target& target);

}  // namespace podling::passes
