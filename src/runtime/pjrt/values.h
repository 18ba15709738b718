// Podling's values as PJRT's, and back.
#pragma once

#include <algorithm>

#include "runtime/client.h"
#include "runtime/pjrt/plugin.h"

namespace podling::runtime {

PJRT_Buffer_Type buffer_type(hlo::DType dtype);
// 0 for a type that holds no data.
int64_t element_bytes(PJRT_Buffer_Type type);

// Both results point into the argument.
std::vector<PJRT_NamedValue> to_named_values(const Attributes& attributes);
PJRT_Program mlir_program(const std::string& module);

Attributes to_attributes(std::span<const PJRT_NamedValue> values);
DeviceInfo describe(Plugin plugin, PJRT_DeviceDescription* about);
DeviceInfo describe(Plugin plugin, PJRT_Device* device);

// By id.
template <typename Handle>
std::vector<DeviceInfo> describe_all(Plugin plugin, Handle* const* handles, size_t count) {
  std::vector<DeviceInfo> devices;
  for (Handle* handle : std::span(handles, count)) devices.push_back(describe(plugin, handle));
  std::ranges::sort(devices, {}, &DeviceInfo::id);
  return devices;
}

}  // namespace podling::runtime
