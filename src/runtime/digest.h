#pragma once

#include <initializer_list>
#include <string>
#include <string_view>

namespace podling::runtime {

// SHA-256 of the parts one after another, in 64 hexadecimal digits.
std::string sha256(std::initializer_list<std::string_view> parts);

}  // namespace podling::runtime
