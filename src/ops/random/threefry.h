// Random numbers, computed for each element from its position, so that they shard like any other
// elementwise op.
#pragma once

#include "ops/core/lowering.h"

namespace podling::ops {

// Meta kernels of random ops are Python that checks little and guesses other strides.
inline constexpr Traits kFresh{.layout = Traits::kContiguous, .without_meta = true};

// Two uint32 for each element.
using Words = std::pair<Value, Value>;

// Threefry-2x32 with 20 rounds (Salmon et al., "Parallel random numbers: as easy as 1, 2, 3").
// All are uint32.
Words threefry(const Value& key0, const Value& key1, Value x0, Value x1);

// A new draw from the op's generator, of at most 2^32 elements.
Words random_words(const Ints& shape);

// The following return the math dtype of `dtype`.

// In [0, 1), on the grid that `dtype` represents exactly.
Value to_uniform(const Words& words, DType dtype);
Value to_normal(const Words& words, DType dtype);
// Of rate 1. Never 0, so that its logarithm and reciprocal are finite.
Value to_exponential(const Words& words, DType dtype);

inline Value random_uniform(const Ints& shape, DType dtype) {
  return to_uniform(random_words(shape), dtype);
}
inline Value random_normal(const Ints& shape, DType dtype) {
  return to_normal(random_words(shape), dtype);
}

// The leading one included.
int significand_bits(DType dtype);

}  // namespace podling::ops
