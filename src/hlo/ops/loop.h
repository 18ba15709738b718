#pragma once

#include "hlo/ops/ops.h"

namespace podling::hlo {

// Runs `body` for each int32 step from 0 to count - 1. Unlike a C++ loop, it is compiled once.
Values counted_loop(int64_t count, const Values& initial,
                    const std::function<Values(const Value& step, const Values& state)>& body);
// The same, for an int32 count that is known only at run time.
Values counted_loop(const Value& count, const Values& initial,
                    const std::function<Values(const Value& step, const Values& state)>& body);

}  // namespace podling::hlo
