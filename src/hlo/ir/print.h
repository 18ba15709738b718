// Instructions as MLIR, in its generic form.
#pragma once

#include "hlo/ir/fragment.h"

namespace podling::hlo {

// Appends its lines to `text`. XLA carries the name of its location into its profiles.
void print(const Instruction& instruction, std::string& text);
std::string print_instructions(const Fragment& fragment);
// Equal only for fragments that do the same.
std::string describe(const Fragment& fragment);

// Any text as a string literal.
std::string string_literal(std::string_view text);

// Equal for modules that differ only in their locations.
uint64_t hash_without_locations(std::string_view module);

}  // namespace podling::hlo
