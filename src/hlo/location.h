// Names on instructions, which XLA carries into its profiles.
#pragma once

#include "hlo/builder.h"

namespace podling::hlo {

// With this name, which may be any text, on every instruction.
Fragment located(Fragment fragment, std::string_view name);

// Equal for modules that differ only in such names.
uint64_t hash_without_locations(std::string_view module);

}  // namespace podling::hlo
