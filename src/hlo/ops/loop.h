#pragma once

#include "hlo/ops/ops.h"

namespace podling::hlo {

// Runs `body` for each int32 step from 0 to count - 1. Unlike a C++ loop, it is compiled once.
Values counted_loop(int64_t count, const Values& initial,
                    const std::function<Values(const Value& step, const Values& state)>& body);

}  // namespace podling::hlo
