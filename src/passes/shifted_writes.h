// XLA's CPU compiler may write a slice in place while it still reads the same array at other
// places, as in x[1:] = x[:-1].clone(), if a reshape stands nearby. Such a write gets a copy.
#pragma once

#include "hlo/ir/fragment.h"

namespace podling::passes {

void copy_before_shifted_writes(hlo::Fragment& main);

}  // namespace podling::passes
