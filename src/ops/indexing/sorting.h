#pragma once

#include "ops/core/lowering.h"

namespace podling::ops {

// The sorted elements and where each came from. Ties keep their order, and NaN is the largest.
Values sorted_with_positions(const Value& x, int64_t dim, bool descending = false);

}  // namespace podling::ops
