// The `xla` device as PyTorch sees it.
#pragma once

#include <ATen/core/TensorBase.h>

#include <optional>

#include "graph/engine.h"

namespace podling::aten {

// The device that "xla" without an index means on this thread.
c10::DeviceIndex current_device();
// Sets it for this thread and for those that have not chosen one.
void set_default_device(c10::DeviceIndex index);

// With its index filled in. Starts the client, and raises if there is no such device.
c10::Device resolve(std::optional<c10::Device> device);

inline graph::Device& graph_device(const at::TensorBase& tensor) {
  return graph::device(tensor.device().index());
}

// Runs `wait` and gives a failed step the exception type that PyTorch raises.
template <typename Wait>
decltype(auto) raising_as_pytorch(Wait wait) {
  try {
    return wait();
  } catch (const graph::Failure& failure) {
    TORCH_CHECK_INDEX(failure.kind != graph::Failure::kIndexError, failure.what());
    TORCH_CHECK_WITH(OutOfMemoryError, failure.kind != graph::Failure::kOutOfMemory,
                     failure.what());
    throw;
  }
}

}  // namespace podling::aten
