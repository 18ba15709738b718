#pragma once

#include "ops/core/call.h"

namespace podling::ops {

// The p-norm over `dims`, which are kept. It is real even if x is complex.
Value vector_norm(const Value& x, double p, const Ints& dims);

}  // namespace podling::ops
