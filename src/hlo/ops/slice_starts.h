#pragma once

#include "hlo/ir/type.h"

namespace podling::hlo {

// The detail of a slice with no gaps. A dynamic one has its starts as operands instead.
struct SliceStarts {
  Ints starts;
};

}  // namespace podling::hlo
