// Copies rows into and out of stacks. Each device does so on its own, so any thread of any host may
// read a row at any time, as it may any other tensor.
#pragma once

#include "graph/execution/device_group.h"
#include "graph/recording/value.h"

namespace podling::graph {

runtime::Buffers copy_row(const runtime::Buffers& stack, hlo::DType dtype, int64_t row,
                          const DeviceGroup& group);
// It returns once the rows are no longer needed.
runtime::Buffers copy_into_stack(const std::vector<runtime::Buffers>& rows, hlo::DType dtype,
                                 const DeviceGroup& group);

}  // namespace podling::graph
