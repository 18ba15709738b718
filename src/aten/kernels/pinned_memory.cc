// PyTorch's factories refuse pin_memory=True without a GPU, and xla cannot take the GPU's place.
// An upload takes any memory, so there they give plain tensors.
#include <ATen/Context.h>
#include <ATen/DeviceAccelerator.h>
#include <ATen/ops/empty_cpu_dispatch.h>
#include <ATen/ops/empty_strided_cpu_dispatch.h>
#include <torch/library.h>

namespace podling::aten {
namespace {

// Asked no sooner, since asking CUDA forbids its use after a fork.
bool pins(std::optional<bool> pin_memory) {
  if (!pin_memory.value_or(false)) return false;
  const std::optional<c10::DeviceType> type = at::getAccelerator();
  return type && at::globalContext().getAcceleratorHooksInterface(type).isAvailable();
}

at::Tensor empty(c10::IntArrayRef sizes, std::optional<c10::ScalarType> dtype,
                 std::optional<c10::Layout> layout, std::optional<c10::Device> device,
                 std::optional<bool> pin_memory, std::optional<c10::MemoryFormat> format) {
  return at::cpu::empty(sizes, dtype, layout, device, pins(pin_memory), format);
}

at::Tensor empty_strided(c10::IntArrayRef sizes, c10::IntArrayRef strides,
                         std::optional<c10::ScalarType> dtype, std::optional<c10::Layout> layout,
                         std::optional<c10::Device> device, std::optional<bool> pin_memory) {
  return at::cpu::empty_strided(sizes, strides, dtype, layout, device, pins(pin_memory));
}

// PyTorch warns of each kernel that is replaced.
struct Silence final : c10::WarningHandler {
  void process(const c10::Warning& /*warning*/) override {}
};

TORCH_LIBRARY_IMPL(aten, CPU, library) {
  Silence silence;
  const c10::WarningUtils::WarningHandlerGuard guard(&silence);
  library.impl("empty.memory_format", TORCH_FN(empty));
  library.impl("empty_strided", TORCH_FN(empty_strided));
}

}  // namespace
}  // namespace podling::aten
