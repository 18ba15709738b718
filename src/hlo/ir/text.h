// Pieces of MLIR text that several files of this folder print.
#pragma once

#include <cstdint>
#include <string>

namespace podling::hlo {

template <typename Items, typename Print>
std::string join(const Items& items, Print print) {
  std::string text;
  for (const auto& item : items) text += (text.empty() ? "" : ", ") + print(item);
  return text;
}

inline std::string print_id(int32_t id) { return "%" + std::to_string(id); }

}  // namespace podling::hlo
