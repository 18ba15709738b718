// One computation for many rows at once, as vmap would write it.
#pragma once

#include "hlo/ir/builder.h"

namespace podling::passes {

// The fragment for stacks of `count` rows in place of the chosen parameters. Its results are all
// stacks. Nothing if it has effects, or does more to a row than pointwise work and reductions.
std::optional<hlo::Fragment> batched(const hlo::Fragment& fragment,
                                     const std::vector<bool>& is_stack, int64_t count);

}  // namespace podling::passes
