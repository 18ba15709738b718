#pragma once

#include <c10/core/ScalarType.h>

#include "hlo/type.h"

namespace podling::aten {

// Raises for a dtype that XLA lacks.
hlo::DType to_dtype(c10::ScalarType type);
c10::ScalarType to_scalar_type(hlo::DType dtype);

// What XLA_USE_BF16 and XLA_DOWNCAST_BF16 ask for.
enum class Narrowing : uint8_t { kNone, kUseBf16, kDowncast };
Narrowing narrowing();
// Frameworks set the variables after they have made the device, so every new tensor asks again.
void refresh_narrowing();

// The dtype that a new value is held in. 0-d tensors are counters and factors, and are never
// narrowed: in bfloat16, 0.999 is 1 and 256 + 1 is 256.
hlo::DType held_dtype(c10::ScalarType type, size_t rank);

}  // namespace podling::aten
