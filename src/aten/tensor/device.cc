#include "aten/tensor/device.h"

#include <ATen/detail/XLAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <algorithm>
#include <cstdlib>

#include "aten/tensor/generator.h"
#include "runtime/process.h"

namespace podling::aten {
namespace {

// No host has more accelerators.
constexpr int64_t kMostDevicesOfAHost = 16;

std::atomic<c10::DeviceIndex> default_index = 0;
thread_local c10::DeviceIndex thread_index = -1;

// Starting the client here would take the TPU from a process that only trains on the CPU, so until
// then this is an upper bound.
c10::DeviceIndex device_count_bound() {
  int64_t count = std::ssize(graph::started_devices());
  if (count == 0) {
    const std::string wanted = runtime::variable("CPU_NUM_DEVICES").value_or("1");
    count = std::max<int64_t>(kMostDevicesOfAHost, std::strtol(wanted.c_str(), nullptr, 10));
  }
  return static_cast<c10::DeviceIndex>(std::min<int64_t>(count, INT8_MAX));
}

// A launcher's process has one device, which a script for CUDA names by its local rank.
c10::DeviceIndex unaliased(c10::DeviceIndex index) {
  const bool is_alias = index > 0 && graph::started_devices().size() <= 1 &&
                        runtime::variable("LOCAL_RANK") == std::to_string(index);
  return is_alias ? c10::DeviceIndex{0} : index;
}

// Each device runs its programs in order, so there is one stream and events have nothing to do.
struct GuardImpl final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return c10::kXLA; }
  c10::Device getDevice() const override { return {c10::kXLA, current_device()}; }
  void setDevice(c10::Device device) const override { uncheckedSetDevice(device); }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    if (device.has_index()) thread_index = device.index();
  }
  c10::Device exchangeDevice(c10::Device device) const override {
    const c10::Device previous = getDevice();
    setDevice(device);
    return previous;
  }
  // Autograd asks at the first backward of any kind, starts a thread for each device, and from then
  // on forbids fork. So there are none until the client has started. The package sees to it that
  // a pass that reaches xla needs none.
  c10::DeviceIndex deviceCount() const noexcept override {
    return static_cast<c10::DeviceIndex>(graph::started_devices().size());
  }

  c10::Stream getStream(c10::Device device) const override {
    return c10::Stream(c10::Stream::DEFAULT, device);
  }
  c10::Stream getDefaultStream(c10::Device device) const override { return getStream(device); }
  c10::Stream getNewStream(c10::Device device, int /*priority*/) const override {
    return getStream(device);
  }
  c10::Stream exchangeStream(c10::Stream stream) const override { return stream; }
  void record(void** /*event*/, const c10::Stream& /*stream*/, const c10::DeviceIndex /*index*/,
              const c10::EventFlag /*flag*/) const override {}
  void block(void* /*event*/, const c10::Stream& /*stream*/) const override {}
};

C10_REGISTER_GUARD_IMPL(XLA, GuardImpl);

struct Hooks final : at::XLAHooksInterface {
  // Before torch 2.16 the registry passes an empty struct.
  explicit Hooks(at::XLAHooksArgs /*arguments*/ = {}) {}

  void init() const override {}
  bool hasXLA() const override { return true; }
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  std::string showConfig() const override { return "  - XLA through Podling\n"; }
  bool hasPrimaryContext(c10::DeviceIndex /*index*/) const override {
    return !graph::started_devices().empty();
  }
  c10::DeviceIndex deviceCount() const override { return device_count_bound(); }
  c10::DeviceIndex getCurrentDevice() const override { return current_device(); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex index) const override {
    return default_generator(index < 0 ? current_device() : unaliased(index));
  }
  at::Generator getNewGenerator(c10::DeviceIndex index) const override {
    return make_generator(index < 0 ? current_device() : unaliased(index));
  }
};

// PyTorch looks the hooks up under this name.
const at::RegistererXLAHooksRegistry kHooks("torch_xla::detail::XLAHooks", at::XLAHooksRegistry(),
                                            at::RegistererXLAHooksRegistry::DefaultCreator<Hooks>);

}  // namespace

c10::DeviceIndex current_device() {
  return thread_index < 0 ? default_index.load() : unaliased(thread_index);
}

void set_default_device(c10::DeviceIndex index) {
  thread_index = index;
  if (graph::mode() != graph::Mode::kReplicas) default_index = index;
}

c10::Device resolve(std::optional<c10::Device> device) {
  graph::client();  // which tells how many devices there are
  const c10::DeviceIndex index =
      device && device->has_index() ? unaliased(device->index()) : current_device();
  graph::device(index);
  return {c10::kXLA, index};
}

}  // namespace podling::aten
