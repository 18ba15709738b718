// The bindings for targets, for the functions that JAX lowers for them, and for export.
#include <pybind11/functional.h>
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include "aten/dispatch/export.h"
#include "aten/tensor/constants.h"
#include "backends/tpu/library.h"
#include "graph/engine.h"
#include "hlo/ops/call.h"
#include "python/bindings.h"

namespace podling {
namespace {

using Types = std::vector<std::pair<std::string, hlo::Ints>>;

int64_t define_function(std::string name, std::string text, const Types& results,
                        std::string origin) {
  hlo::Function function{std::move(name), std::move(text), {}, std::move(origin)};
  for (const auto& [dtype, shape] : results)
    function.results.push_back({hlo::dtype_named(dtype), shape});
  return hlo::define_function(std::move(function));
}

void set_kernel_library(py::function library) {
  tpu::set_kernel_library([library = library.release()](const std::string& name,
                                                        const std::vector<hlo::Type>& operands,
                                                        const tpu::KernelOptions& options) {
    Types types;
    for (const hlo::Type& type : operands) types.emplace_back(hlo::name(type.dtype), type.shape);
    const py::gil_scoped_acquire gil;
    try {
      return library(name, types, options).cast<std::variant<int64_t, std::string>>();
    } catch (const py::error_already_set& error) {
      throw hlo::Error(error.what());
    }
  });
}

}  // namespace

void bind_kernels(py::module_& module) {
  py::class_<hlo::Target>(module, "Target")
      .def_property_readonly("platform",
                             [](const hlo::Target& it) {
                               constexpr std::array kNames = {"cpu", "cuda", "tpu", "other"};
                               return kNames.at(static_cast<size_t>(it.platform));
                             })
      .def_readonly("kind", &hlo::Target::kind)
      .def_readonly("interpreted", &hlo::Target::interpreted);
  module.def("target", [] { return graph::target(); }, ReleaseGil());
  module.def("define_function", define_function);
  module.def("export_function", aten::export_function, ReleaseGil());
  module.def("pending_program", aten::pending_program, ReleaseGil());
  module.def("set_kernel_library", set_kernel_library);
  module.def("slopes", aten::slopes, ReleaseGil());
}

}  // namespace podling
