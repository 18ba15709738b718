#pragma once

#include <fmt/base.h>

#include <stdexcept>
#include <string>

namespace podling::hlo {

// Everything the engine refuses is one of these; Python sees a RuntimeError.
struct Error : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// A lowering cannot take this call, and leaves it to the portable lowering or to the CPU. Whatever
// else one throws for a call that PyTorch accepts is a bug.
struct Declined : Error {
  using Error::Error;
};

// Formatting is compiled once, in error.cc: inlining fmt costs seconds in every file.
std::string vformat(fmt::string_view pattern, fmt::format_args arguments);

template <typename... Args>
std::string format(fmt::format_string<Args...> pattern, Args&&... arguments) {
  return hlo::vformat(fmt::string_view(pattern.str), fmt::make_format_args(arguments...));
}

template <typename... Args>
[[noreturn]] void fail(fmt::format_string<Args...> pattern, Args&&... arguments) {
  throw Error(hlo::vformat(fmt::string_view(pattern.str), fmt::make_format_args(arguments...)));
}

template <typename... Args>
void require(bool holds, fmt::format_string<Args...> pattern, Args&&... arguments) {
  if (!holds) fail(pattern, std::forward<Args>(arguments)...);
}

template <typename... Args>
[[noreturn]] void decline(fmt::format_string<Args...> pattern, Args&&... arguments) {
  throw Declined(hlo::vformat(fmt::string_view(pattern.str), fmt::make_format_args(arguments...)));
}

template <typename... Args>
void decline_unless(bool holds, fmt::format_string<Args...> pattern, Args&&... arguments) {
  if (!holds) decline(pattern, std::forward<Args>(arguments)...);
}

}  // namespace podling::hlo
