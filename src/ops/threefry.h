// Random numbers, computed for each element from its position, so that they shard like any other
// elementwise op. Every call is a new draw from the op's generator.
#pragma once

#include "ops/call.h"

namespace podling::ops {

// Threefry-2x32 with 20 rounds (Salmon et al., "Parallel random numbers: as easy as 1, 2, 3").
// All are uint32.
std::pair<Value, Value> threefry(const Value& key0, const Value& key1, Value x0, Value x1);

// Two independent uint32 words for each element, of which there may be 2^32.
std::pair<Value, Value> random_words(const Ints& shape);
// In [0, 1), on the grid that `dtype` represents exactly; returned in its math dtype.
Value random_uniform(const Ints& shape, DType dtype);
// Standard normal, in the math dtype of `dtype`.
Value random_normal(const Ints& shape, DType dtype);

}  // namespace podling::ops
