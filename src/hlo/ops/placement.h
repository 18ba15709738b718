// Values that wait in the host's memory while a program runs.
#pragma once

#include "hlo/ir/builder.h"

namespace podling::hlo {

enum class Memory : uint8_t { kDevice, kHost };

// The identity, with `memory` as its detail. passes/offloading.h decides whether anything moves.
Value request_placement(const Value& x, Memory memory);
Value place(const Value& x, Memory memory);

}  // namespace podling::hlo
