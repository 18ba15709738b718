#pragma once

#include "hlo/ir/scoped.h"

namespace podling::graph {

// While one lives, target() on this thread is of no platform, so every op has its portable
// lowering.
struct PortableTarget : hlo::Scoped<PortableTarget> {};

}  // namespace podling::graph
