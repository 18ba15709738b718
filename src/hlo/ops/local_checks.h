#pragma once

#include "hlo/ir/builder.h"

namespace podling::hlo {

// Whether a check holds on all partitions. After to_local each has an answer of its own, which
// would make a local value of every tensor that a failure undoes.
Value holds_everywhere(const Check& check);

}  // namespace podling::hlo
