#include "graph/engine.h"

#include "graph/portable.h"
#include "runtime/process.h"

namespace podling::graph {
namespace {

// Never destroyed: tensors outlive static destructors, and programs may still be running.
struct Engine {
  std::function<ClientMaker()> choose;
  std::mutex mutex;
  std::atomic<bool> started = false;
  std::atomic<Mode> mode = Mode::kIndependent;
  std::unique_ptr<runtime::Client> client;
  std::array<hlo::Target, 3> targets;  // by mode
  hlo::Target portable;
  std::vector<std::unique_ptr<Device>> devices;
};
Engine& engine = immortal<Engine>();

void start() {
  hlo::require(!runtime::forked_from_client(),
               "this process was forked after its parent had used an xla device, and XLA's threads "
               "do not survive that. Keep xla tensors in the parent, or start processes with the "
               "'spawn' method.");
  if (engine.started.load(std::memory_order_acquire)) return;
  const ClientMaker make = engine.choose();
  const std::scoped_lock lock(engine.mutex);
  if (engine.started) return;
  engine.client = make();
  for (const Mode mode : {Mode::kIndependent, Mode::kReplicas, Mode::kSpmd}) {
    engine.targets[static_cast<size_t>(mode)] = target_of(*engine.client, mode);
  }
  for (int index = 0; index < std::ssize(engine.client->local_devices()); ++index) {
    engine.devices.push_back(std::make_unique<Device>(*engine.client, index, engine.mode));
  }
  engine.started = true;
}

}  // namespace

void set_client_chooser(std::function<ClientMaker()> choose) { engine.choose = std::move(choose); }

void set_mode(Mode mode) {
  if (engine.mode == mode) return;
  hlo::require(engine.mode != Mode::kSpmd, "this process uses SPMD, and cannot also run replicas");
  for (const auto& device : started_devices()) device->set_mode(mode);
  engine.mode = mode;
}

Mode mode() { return engine.mode; }

runtime::Client& client() {
  start();
  return *engine.client;
}

const hlo::Target& target() {
  start();
  if (PortableTarget::innermost() != nullptr) return engine.portable;
  return engine.targets[static_cast<size_t>(engine.mode.load(std::memory_order_relaxed))];
}

Device& device(int index) {
  start();
  hlo::require(index == 0 || engine.mode.load(std::memory_order_relaxed) != Mode::kSpmd,
               "under SPMD all devices stand behind xla:0, and there is no xla:{}. Call use_spmd() "
               "before making tensors, and move them to 'xla'.",
               index);
  if (index < 0 || index >= std::ssize(engine.devices)) {
    hlo::fail("the device xla:{} is out of range: this process has {} xla device(s).{}", index,
              engine.devices.size(),
              engine.client->platform() == "cpu" ? " Set CPU_NUM_DEVICES for more." : "");
  }
  return *engine.devices[index];
}

std::span<const std::unique_ptr<Device>> started_devices() {
  if (!engine.started || runtime::forked_from_client()) return {};
  return engine.devices;
}

}  // namespace podling::graph
