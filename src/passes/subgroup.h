#pragma once

#include "hlo/ir/fragment.h"

namespace podling::passes {

// The program as only these ascending replicas run it, which XLA then numbers from 0.
hlo::Fragment among(const hlo::Fragment& program, const hlo::Ints& replicas);

}  // namespace podling::passes
