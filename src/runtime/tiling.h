#pragma once

#include "hlo/ops/sharding.h"

namespace podling::runtime {

// Both read an xla.OpSharding, and give one answer, or one for each element of a tuple.
std::vector<std::string_view> element_shardings(std::string_view op_sharding);
std::vector<hlo::Tiling> parse_tilings(std::string_view op_sharding);

}  // namespace podling::runtime
