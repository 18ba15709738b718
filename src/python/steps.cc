// The ends of steps, and their failures.
#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>
#include <pybind11/functional.h>
#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/pybind.h>

#include "aten/tensor/access.h"
#include "aten/tensor/device.h"
#include "aten/tensor/transfer.h"
#include "graph/hooks.h"
#include "graph/metrics.h"
#include "python/bindings.h"

namespace podling {
namespace {

// A replica has only its own device; other threads may drive the others.
template <typename Action>
void on_devices(Action action) {
  HANDLE_TH_ERRORS
  const py::gil_scoped_release no_gil;
  auto devices = graph::started_devices();
  if (graph::mode() == graph::Mode::kReplicas && !devices.empty()) {
    devices = devices.subspan(aten::current_device(), 1);
  }
  for (const auto& device : devices) {
    aten::raising_as_pytorch([&] { std::invoke(action, *device); });
  }
  END_HANDLE_TH_ERRORS_PYBIND
}

// For a graph of torch.compile, whose own ops autograd does not record.
void begin_differentiated_graph(graph::Device& device) {
  device.record(aten::in_backward_pass()
                    ? aten::role_of({}, device)
                    : graph::Role{graph::Role::kForward, /*takes_parameter=*/true});
}

// The hooks are called from within an op, below autograd, and Python code expects to be above it.
template <typename... Args>
std::function<void(Args...)> above_autograd(std::function<void(Args...)> hook) {
  return [hook = std::move(hook)](Args... arguments) {
    const bool has_grad_mode = c10::GradMode::is_enabled();
    const c10::impl::ForceDispatchKeyGuard keys(c10::default_included_set,
                                                c10::default_excluded_set);
    const c10::InferenceMode inference_mode(c10::InferenceMode::is_enabled());
    const c10::AutoGradMode grad_mode(has_grad_mode);
    hook(arguments...);
  };
}

// None for what is on the device, or is no counter.
py::object counter(py::handle value) {
  if (THPVariable_Check(value.ptr())) {
    const at::Tensor& tensor = THPVariable_Unpack(value.ptr());
    return tensor.is_cpu() && tensor.numel() == 1 ? value.attr("item")() : py::none();
  }
  const bool is_number = py::isinstance<py::int_>(value) || py::isinstance<py::float_>(value);
  return is_number ? py::reinterpret_borrow<py::object>(value) : py::none();
}

// Of an optimizer's state, by the id of each parameter. In Python it takes 4% of a step's host
// time.
py::dict counters_of(const py::dict& state) {
  py::dict all;
  for (const auto& [parameter, entries] : state) {
    if (!py::isinstance<py::dict>(entries)) continue;
    const py::dict own;
    for (const auto& [key, value] : entries.cast<py::dict>()) own[key] = counter(value);
    all[py::int_(reinterpret_cast<uintptr_t>(parameter.ptr()))] = own;
  }
  return all;
}

// Whether reading it would run the ops that have been recorded.
bool is_pending(const at::Tensor& tensor) {
  const graph::ValuePtr value = aten::look_up_cell(tensor).value;
  return value && !aten::graph_device(tensor).data(*value);
}

void bind_failures(py::module_& module) {
  module.def("counters_of", counters_of);
  module.def(
      "position",
      [](int device) {
        const auto [epoch, op] = graph::device(device).position();
        return std::pair(epoch, op);
      },
      ReleaseGil());
  module.def("on_undo", [](decltype(graph::Hooks::on_undo) hook) {
    graph::hooks.on_undo = above_autograd(std::move(hook));
  });
  module.def("has_failed", aten::has_failed, ReleaseGil());
  module.def("require_value", torch::wrap_pybind_function_no_gil(aten::require_value));
  module.def("finish", [] { on_devices(&graph::Device::finish); });
}

}  // namespace

void bind_steps(py::module_& module) {
  module.def("sync", [] {
    graph::count("MarkStep");
    on_devices(&graph::Device::sync);
  });
  module.def("flush", [] { on_devices([](graph::Device& device) { device.flush(); }); });
  module.def("is_pending", is_pending, ReleaseGil());
  module.def("set_eager", [](bool enabled) { graph::eager = enabled; });
  module.def(
      "set_region",
      [](std::optional<std::string> name, bool whole) {
        std::optional<graph::Device::Region> region;
        if (name) region = {*name, whole};
        graph::device(aten::current_device()).set_region(region);
      },
      ReleaseGil());
  module.def(
      "graph_digest", [] { return graph::device(aten::current_device()).take_digest(); },
      ReleaseGil());
  module.def("begin_step", [] { on_devices(begin_differentiated_graph); });
  module.def("wait", [] { on_devices(&graph::Device::wait); });
  // It gives the first tape of `device` whose ops a failure may yet undo.
  module.def("begin_optimizer_step", [](int device) {
    uint64_t first_open = 0;
    on_devices([&](graph::Device& it) {
      it.begin_optimizer_step();
      if (&it == &graph::device(device)) first_open = it.first_open_epoch();
    });
    return first_open;
  });
  module.def("end_optimizer_step", [] { on_devices(&graph::Device::end_optimizer_step); });
  module.def("on_round", [](std::function<void()> hook) {
    graph::hooks.on_round = above_autograd(std::move(hook));
  });
  bind_failures(module);
}

}  // namespace podling
