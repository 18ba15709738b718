#pragma once

#include <pybind11/pybind11.h>

#include "runtime/client.h"
#include "runtime/key_value.h"

namespace podling {

namespace py = pybind11;
using ReleaseGil = py::call_guard<py::gil_scoped_release>;

void bind_control(py::module_& module);
void bind_diagnostics(py::module_& module);
void bind_kernels(py::module_& module);
void bind_negotiation(py::module_& module);
void bind_steps(py::module_& module);
void bind_parallel(py::module_& module);
void bind_replay(py::module_& module);
void bind_store(py::module_& module);
void bind_runtime(py::module_& module);
void bind_termination(py::module_& module);

// Over a torch.distributed.Store, which it uses without the GIL.
std::shared_ptr<runtime::KeyValueStore> adopt_store(const py::object& store, std::string secret);
// Over an object like podling.runtime.jaxlib.Client.
std::unique_ptr<runtime::Client> adopt_client(const py::object& client);

}  // namespace podling
