// Recording and replaying a function, and noticing when Python objects have changed.
#include "aten/replay/replay.h"

#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/pybind.h>

#include "python/bindings.h"
#include "python/call_tracer.h"
#include "python/snapshot.h"

namespace podling {
namespace {

// They live as long as the list does. None stands for an undefined tensor.
aten::TensorList unpack(const py::list& tensors) {
  static const at::Tensor undefined;
  aten::TensorList unpacked;
  unpacked.reserve(tensors.size());
  for (const py::handle tensor : tensors) {
    if (!tensor.is_none() && !THPVariable_Check(tensor.ptr())) throw py::type_error("not a tensor");
    unpacked.push_back(tensor.is_none() ? &undefined : &THPVariable_Unpack(tensor.ptr()));
  }
  return unpacked;
}

}  // namespace

void bind_replay(py::module_& module) {
  py::register_local_exception<aten::NotReplayable>(module, "NotReplayable");
  py::class_<aten::Replay>(module, "Replay")
      .def("repeats", &aten::Replay::repeats)
      .def("written_inputs", &aten::Replay::written_inputs)
      .def("run", [](const aten::Replay& replay, const py::list& inputs) {
        HANDLE_TH_ERRORS
        aten::TensorList unpacked = unpack(inputs);
        const py::gil_scoped_release no_gil;
        return replay.run(std::move(unpacked));
        END_HANDLE_TH_ERRORS_PYBIND
      });
  py::class_<aten::Recorder>(module, "Recorder")
      .def(py::init([](const py::list& inputs, bool with_gradients) {
        aten::TensorList unpacked = unpack(inputs);
        const py::gil_scoped_release no_gil;
        return std::make_unique<aten::Recorder>(std::move(unpacked), with_gradients);
      }))
      .def_static("is_active", [] { return aten::Recorder::active() != nullptr; })
      .def("stop", &aten::Recorder::stop, ReleaseGil())
      .def("finish", [](aten::Recorder& recorder, const py::list& results) {
        return recorder.finish(unpack(results));
      });
  py::class_<Snapshot>(module, "Snapshot")
      .def(py::init<>())
      .def("add", &Snapshot::add)
      .def("add_names", &Snapshot::add_names)
      .def("add_items", &Snapshot::add_items)
      .def("add_object", &Snapshot::add_object)
      .def("add_call", &Snapshot::add_call)
      .def("first_change", &Snapshot::first_change);
  py::class_<CallTracer>(module, "CallTracer")
      .def(py::init<py::str>())
      .def("stop", &CallTracer::stop)
      .def("has_given_up", &CallTracer::has_given_up)
      .def("functions", &CallTracer::functions)
      .def("builtins", &CallTracer::builtins);
}

}  // namespace podling
