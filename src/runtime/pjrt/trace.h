#pragma once

#include "runtime/client.h"
#include "runtime/pjrt/plugin.h"

namespace podling::runtime {

// Null if the plugin has no profiler extension.
std::unique_ptr<DeviceTrace> start_pjrt_trace(Plugin plugin);

}  // namespace podling::runtime
