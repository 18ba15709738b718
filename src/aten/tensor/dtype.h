#pragma once

#include <c10/core/ScalarType.h>

#include "hlo/ir/type.h"

namespace podling::aten {

// Raises for a dtype that XLA lacks.
hlo::DType to_dtype(c10::ScalarType type);
c10::ScalarType to_scalar_type(hlo::DType dtype);

// Whether XLA_USE_BF16 or XLA_DOWNCAST_BF16 is set; see precision.h.
bool uses_bfloat16();
// Whether any tensor may be held in a dtype other than its own.
bool has_used_bfloat16();
// Frameworks set the variables after they have made the device, so every new tensor asks again.
void refresh_narrowing();

// The dtype that a new value is held in, unless it is an activation: with those variables, float32
// for float64. 0-d tensors are counters and factors, and keep theirs.
hlo::DType held_dtype(c10::ScalarType type, size_t rank);

}  // namespace podling::aten
