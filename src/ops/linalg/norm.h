#pragma once

#include "ops/core/call.h"

namespace podling::ops {

// The orders that have a formula of their own, or that an op may refuse.
bool is_special_order(double p);

// The p-norm over `dims`, which are kept. It is real even if x is complex. A special order must
// be a constant.
Value vector_norm(const Value& x, const Scalar& p, const Ints& dims);

}  // namespace podling::ops
