#pragma once

#include "hlo/ir/module.h"

namespace podling::passes {

// XLA splits unevenly only inside a program. So such parameters and results get their padding,
// which is sliced off and put back with no communication.
void pad_boundary(hlo::Module& module);

}  // namespace podling::passes
