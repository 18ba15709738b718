#pragma once

#include "hlo/ir/builder.h"

namespace podling::hlo {

// The int32 positions of the k largest elements in the last dimension, largest first. Floats are
// ordered by sign and bits, so a NaN is largest or smallest as its sign says.
Value top_k(const Value& x, int64_t k);

}  // namespace podling::hlo
