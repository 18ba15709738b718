// Index tensors. XLA clamps or drops a bad index where PyTorch raises, so each one is checked here.
#pragma once

#include "ops/core/lowering.h"

namespace podling::ops {

// The narrowest dtype that numbers `count` things: TPUs emulate 64 bits.
inline DType position_dtype(int64_t count) { return count > INT32_MAX ? kI64 : kI32; }
// Each element's coordinate in `dim`.
Value positions_along(const Value& x, int64_t dim);

void require_index_dtype(const Value& index);
// `index`, once the program has been made to raise unless it is in [0, size).
Value checked(const Value& index, int64_t size,
              DeviceAssert::Kind kind = DeviceAssert::kIndexError);
// The same where a negative index counts from the end. The result is never negative.
Value wrapped(const Value& index, int64_t size);

// The combiner of a scatter that overwrites.
inline Value overwrite(const Value& /*old*/, const Value& update) { return update; }

Value flatten(const Value& x);
Value running_sum(const Value& x, int64_t dim = 0);
// How many elements are true up to and including each one, in row-major order.
Value running_count(const Value& mask);
// How often each of 0, ..., size - 1 occurs in `index`. Other numbers are left out.
Value occurrences(const Value& index, int64_t size);
// For each of `count` items, how many of the `boundaries` are at or before it.
Value segment_of_each(const Value& boundaries, int64_t count);
// [count, rank]: the coordinates of the first true elements, then rows of `fill`.
Value coordinates_of(const Value& mask, int64_t count, int64_t fill = 0);

}  // namespace podling::ops
