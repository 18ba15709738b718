#pragma once

#include "hlo/ir/builder.h"

namespace podling::hlo {

// The same values. The compiler moves and merges no work across it.
Values optimization_barrier(const Values& xs);

}  // namespace podling::hlo
