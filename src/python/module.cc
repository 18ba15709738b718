// podling._engine. Every call that may wait releases the GIL.
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <pybind11/functional.h>
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>

#include "aten/dispatch/hooks.h"
#include "aten/dispatch/registration.h"
#include "aten/tensor/device.h"
#include "aten/tensor/generator.h"
#include "aten/tensor/storage.h"
#include "graph/hooks.h"
#include "ops/core/lowering.h"
#include "python/bindings.h"
#include "runtime/pjrt/client.h"

namespace podling {
namespace {

// `choose` gives a podling.runtime.plugins.Choice, or a client that is written in Python.
graph::ClientMaker ask_for_client(const std::function<py::object()>& choose) {
  const py::gil_scoped_acquire gil;
  const py::object choice = choose();
  if (!py::hasattr(choice, "path")) {
    auto client = std::make_shared<std::unique_ptr<runtime::Client>>(adopt_client(choice));
    return [client] { return std::move(*client); };
  }
  const py::object store = choice.attr("store");
  const auto secret = choice.attr("secret").cast<std::string>();
  return [path = choice.attr("path").cast<std::string>(),
          options = choice.attr("options").cast<runtime::Attributes>(),
          shared = store.is_none() ? nullptr : adopt_store(store, secret)] {
    return runtime::make_pjrt_client(path, options, shared);
  };
}

// Threads that are replicas must not reseed each other.
void seed_all(uint64_t seed) {
  if (graph::mode() != graph::Mode::kReplicas || graph::started_devices().size() < 2) {
    aten::seed_all_generators(seed);
    return;
  }
  at::Generator own = aten::default_generator(aten::current_device());
  const std::scoped_lock lock(own.mutex());
  own.set_current_seed(seed);
}

bool is_interrupt(const std::exception& error) {
  const auto* raised = dynamic_cast<const py::error_already_set*>(&error);
  if (raised == nullptr) return false;
  const py::gil_scoped_acquire gil;
  return !raised->matches(PyExc_Exception);
}

void skip_destructors(int status, void* /*argument*/) {
  std::fflush(nullptr);
  _exit(status);
}

// Static destructors would tear XLA down under a running compile, and waiting could take minutes.
void skip_destructors_if_busy(int status, void* argument) {
  for (const auto& device : graph::started_devices()) {
    if (!device->idle()) skip_destructors(status, argument);
  }
}

void bind_setup(py::module_& module) {
  module.def("install", [](std::function<py::object()> choose,
                           decltype(aten::PythonHooks::find_decomposition) find_decomposition,
                           decltype(aten::PythonHooks::warn_of_fallback) warn_of_fallback) {
    graph::set_client_chooser([choose = std::move(choose)] { return ask_for_client(choose); });
    // Only the main thread runs signal handlers; others need not queue for the GIL.
    graph::hooks.check_interrupt = [] {
      if (gettid() != getpid()) return;
      const py::gil_scoped_acquire gil;
      if (PyErr_CheckSignals() != 0) throw py::error_already_set();
    };
    // PyTorch keeps the GIL in some methods that read a tensor, and a client in Python needs it.
    graph::hooks.step_aside = []() -> std::shared_ptr<void> {
      if (Py_IsInitialized() == 0 || PyGILState_Check() == 0) return nullptr;
      return std::make_shared<py::gil_scoped_release>();
    };
    aten::python_hooks = {std::move(find_decomposition), std::move(warn_of_fallback), is_interrupt};
    aten::register_kernels();
  });
  module.def("prepare_exit", [] { on_exit(skip_destructors_if_busy, nullptr); });
  module.def("fail_at_exit", [] {
    on_exit(
        [](int status, void* argument) { skip_destructors(status == 0 ? 1 : status, argument); },
        nullptr);
  });
  module.def("skip_destructors", [] { on_exit(skip_destructors, nullptr); });
  module.def("lowered_ops", ops::lowered_names);
}

void bind_devices(py::module_& module) {
  py::class_<runtime::DeviceInfo>(module, "DeviceInfo")
      .def(py::init<int, int, std::string, runtime::Attributes>())
      .def_readonly("id", &runtime::DeviceInfo::id)
      .def_readonly("process_index", &runtime::DeviceInfo::process_index)
      .def_readonly("kind", &runtime::DeviceInfo::kind)
      .def_readonly("attributes", &runtime::DeviceInfo::attributes);
  module.def("started", [] { return !graph::started_devices().empty(); });
  module.def("platform", [] { return graph::client().platform(); }, ReleaseGil());
  module.def("process_index", [] { return graph::client().process_index(); }, ReleaseGil());
  module.def("local_devices", [] { return graph::client().local_devices(); }, ReleaseGil());
  module.def("global_devices", [] { return graph::client().global_devices(); }, ReleaseGil());
  module.def("current_device", [] { return static_cast<int>(aten::current_device()); });
  module.def(
      "set_device",
      [](int index) {
        graph::device(index);
        aten::set_default_device(static_cast<c10::DeviceIndex>(index));
      },
      ReleaseGil());
  module.def(
      "exchange_device",
      [](c10::DeviceIndex index) -> int {
        const c10::Device device = aten::resolve(c10::Device(c10::kXLA, index));
        return c10::impl::getDeviceGuardImpl(c10::kXLA)->exchangeDevice(device).index();
      },
      ReleaseGil());
}

void bind_tensors(py::module_& module) {
  module.def("default_generator", [](c10::DeviceIndex index) -> at::Generator {
    return aten::default_generator(index);
  });
  module.def("seed_all", seed_all);
  module.def("swap_storages",
             [](const at::Tensor& a, const at::Tensor& b) { aten::swap_storages(a, b); });
}

}  // namespace
}  // namespace podling

PYBIND11_MODULE(_engine, module) {
  podling::bind_setup(module);
  podling::bind_devices(module);
  podling::bind_tensors(module);
  podling::bind_negotiation(module);
  podling::bind_steps(module);
  podling::bind_parallel(module);
  podling::bind_kernels(module);
  podling::bind_replay(module);
  podling::bind_control(module);
  podling::bind_store(module);
  podling::bind_runtime(module);
  podling::bind_termination(module);
  podling::bind_diagnostics(module);
}
