#include "hlo/ir/error.h"

#include <fmt/format.h>

namespace podling::hlo {

std::string vformat(fmt::string_view pattern, fmt::format_args arguments) {
  return fmt::vformat(pattern, arguments);
}

}  // namespace podling::hlo
