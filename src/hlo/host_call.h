#pragma once

#include "hlo/builder.h"

namespace podling::hlo {

// Stored programs call this name, so it changes whenever the meaning of a call does.
inline constexpr std::string_view kHostCallTarget = "podling_host_1";

// A call of the function that runtime/host_calls.h has registered. All arrays are row-major.
Value host_call(const Ints& numbers, const Values& operands, const Type& result);

}  // namespace podling::hlo
