// Follows a value of the current Builder back through the instructions that only arrange it.
#pragma once

#include "hlo/ir/builder.h"

namespace podling::hlo {

// A value as it lies in a larger array, along whose other dimensions it does not vary.
struct Embedded {
  static constexpr int64_t kNowhere = -1;

  Value value;
  Ints dims;  // for each of its own, the larger array's; kNowhere if its size is 1

  static Embedded whole(const Value& value);
  // The same elements, before any broadcast, transpose, constraint or reshape that moves none.
  Embedded source() const;
  // For a source. Each operand, if an elementwise op of this kind gives it.
  std::optional<std::vector<Embedded>> operands_of(Primitive primitive) const;
  // It may say yes where the answer is no.
  bool varies_along(int64_t dim) const;
  // As an array of this shape, which has these dimensions of the larger array.
  Value along(const Ints& outer_dims, const Ints& shape) const;
};

// Integers that equal offset + the sum of slopes[dim] * index[dim].
struct Affine {
  int64_t offset = 0;
  Ints slopes;
};
// Over the `rank` dimensions of the larger array. Nothing unless constants and iotas tell.
std::optional<Affine> affine_form(const Embedded& integers, int64_t rank);

}  // namespace podling::hlo
