#pragma once

#include "hlo/sharding.h"

namespace podling::runtime {

// Reads an xla.OpSharding: one tiling, or one for each element of a tuple.
std::vector<hlo::Tiling> parse_tilings(std::string_view op_sharding);

}  // namespace podling::runtime
