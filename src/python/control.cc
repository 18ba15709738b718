// Tracing the bodies of loops and branches, and recording the ops that are made of them.
#include <pybind11/functional.h>
#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

#include "aten/control/tracer.h"
#include "python/bindings.h"

namespace podling {
namespace {

struct Op {
  graph::OpPtr op;
};

}  // namespace

void bind_control(py::module_& module) {
  using aten::Body;
  using aten::Refs;
  using aten::Tracer;
  const py::class_<graph::Scalar> number(module, "Number");
  py::class_<Op>(module, "Op")
      .def("scan",
           [](const Op& body, int64_t count, bool reverse, int64_t state, int64_t sliced,
              int64_t summed) {
             return Op{aten::scan_op(body.op, {count, reverse, state, sliced, summed})};
           })
      .def("while_loop", [](const Op& body) { return Op{aten::while_op(body.op)}; })
      .def("cond",
           [](const Op& if_true, const Op& if_false, int64_t shared) {
             return Op{aten::cond_op(if_true.op, if_false.op, shared)};
           })
      .def("run", [](const Op& it, const std::vector<aten::Operand>& operands,
                     const std::vector<c10::ScalarType>& dtypes, c10::Device device) {
        HANDLE_TH_ERRORS
        const py::gil_scoped_release no_gil;
        return aten::run_op(it.op, operands, dtypes, device);
        END_HANDLE_TH_ERRORS_PYBIND
      });
  py::class_<Body>(module, "Body")
      .def("operands", &Body::operands)
      .def("extract", [](const Body& body, const Refs& operands, const Refs& results,
                         Body::Pass pass) { return Op{body.extract(operands, results, pass)}; });
  py::class_<Tracer>(module, "Tracer")
      .def_static(
          "innermost", [] { return Tracer::innermost(); }, py::return_value_policy::reference)
      .def("argument", &Tracer::argument)
      .def("result", &Tracer::result)
      .def("size", &Tracer::size)
      .def("writes", &Tracer::writes)
      .def("draws", &Tracer::draws)
      .def("cut_edges", &Tracer::cut_edges);
  module.def("trace", [](c10::Device device, const py::function& body) {
    return Tracer::trace(device, [&](Tracer& tracer) {
      body(py::cast(&tracer, py::return_value_policy::reference));
    });
  });
  module.def("random_state", aten::random_state, ReleaseGil());
}

}  // namespace podling
