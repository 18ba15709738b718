#pragma once

#include <map>

#include "hlo/ir/target.h"
#include "passes/propagation.h"

namespace podling::passes {

// The weights, by id, that several products would each gather, with the axes that they have once
// gathered. It is empty unless a device has room to keep all of them for the whole step.
std::map<int32_t, Axes> weights_to_keep(const Fragment& main, const Propagation& propagation,
                                        const Target& target);

}  // namespace podling::passes
