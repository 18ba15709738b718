// The bindings for many devices: modes, shardings, and what the watchdog sees.
#include <pybind11/functional.h>
#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

#include "aten/tensor/device.h"
#include "aten/tensor/marks.h"
#include "aten/tensor/sharding.h"
#include "graph/execution/uploads.h"
#include "graph/hooks.h"
#include "python/bindings.h"

namespace podling {
namespace {

using hlo::Ints;
using hlo::Sharding;
using hlo::ShardingPtr;

constexpr auto kInterned = py::return_value_policy::reference;

// The sharding, the bytes of an element, and the device id and shape of each local buffer.
using Placement = std::tuple<ShardingPtr, int64_t, std::vector<std::pair<int, Ints>>>;

Placement placement(const at::Tensor& tensor) {
  const graph::DataPtr data = aten::make_resident(tensor);
  if (!data) return {};
  std::vector<std::pair<int, Ints>> buffers;
  for (const auto& buffer : data->buffers()) {
    buffers.emplace_back(buffer->device_id(), buffer->shape());
  }
  return {data->sharding().value_or(nullptr), byte_size(data->type.dtype), buffers};
}

void bind_shardings(py::module_& module) {
  py::class_<Sharding, std::unique_ptr<Sharding, py::nodelete>>(module, "Sharding")
      .def_property_readonly("mesh_shape", [](const Sharding& it) { return it.mesh.shape; })
      .def_property_readonly("partitions", [](const Sharding& it) { return it.mesh.partitions; })
      .def_property_readonly("axis_names", [](const Sharding& it) { return it.mesh.names; })
      .def_readonly("axes", &Sharding::axes)
      .def("tile_counts", &Sharding::tile_counts)
      .def("tile_of", &Sharding::tile_of);
  module.def(
      "sharding",
      [](Ints shape, Ints partitions, std::vector<std::string> names, std::vector<Ints> axes) {
        return hlo::intern({{shape, partitions, names}, axes});
      },
      kInterned);
  module.def("at_boundary", hlo::at_boundary, kInterned);

  using torch::wrap_pybind_function_no_gil;
  module.def("mark_sharding", wrap_pybind_function_no_gil(aten::mark_sharding));
  module.def("offload", wrap_pybind_function_no_gil(aten::offload));
  module.def("sharding_of", aten::mark_of, kInterned);
  module.def("can_be_marked", aten::can_be_marked);
  module.def("take_mark", aten::take_mark, kInterned);
  module.def("give_mark", wrap_pybind_function_no_gil(aten::give_mark));
  module.def("marked_leaves", aten::marked_leaves);
  module.def("placement", wrap_pybind_function_no_gil(placement), kInterned);
  module.def("prefetch", wrap_pybind_function_no_gil(aten::prefetch));
  module.def("local_shard", wrap_pybind_function_no_gil(aten::local_shard));
  module.def("local_shards", wrap_pybind_function_no_gil(aten::local_shards));
  module.def("load_local_shards", wrap_pybind_function_no_gil(aten::load_local_shards));
}

void bind_watchdog(py::module_& module) {
  py::class_<graph::CollectiveLaunch>(module, "CollectiveLaunch")
      .def_property_readonly(
          "collectives",
          [](const graph::CollectiveLaunch& it) { return it.fingerprint.collectives; })
      .def_property_readonly(
          "with_ancestors",
          [](const graph::CollectiveLaunch& it) { return it.fingerprint.with_ancestors; })
      .def_readonly("program", &graph::CollectiveLaunch::program);
  py::class_<graph::Upload>(module, "Upload")
      .def_readonly("place", &graph::Upload::place)
      .def_readonly("what", &graph::Upload::what)
      .def_readonly("digest", &graph::Upload::digest);
  module.def("uploads_of", graph::uploads_of, ReleaseGil());
  py::class_<graph::DeviceStatus>(module, "DeviceStatus")
      .def_readonly("launch_count", &graph::DeviceStatus::launch_count)
      .def_readonly("latest", &graph::DeviceStatus::latest)
      .def_readonly("awaited", &graph::DeviceStatus::awaited);
  module.def(
      "device_status",
      [](int device, uint64_t known) { return graph::device(device).status(known); }, ReleaseGil());
  module.def(
      "fingerprints",
      [] {
        std::vector<uint64_t> digests;
        for (const graph::CollectiveLaunch& it :
             graph::device(aten::current_device()).status().latest) {
          digests.push_back(it.fingerprint.with_ancestors);
        }
        return digests;
      },
      ReleaseGil());
  module.def("admit_by", [](std::function<void(int, uint64_t)> admit) {
    graph::hooks.admit = std::move(admit);
  });
}

}  // namespace

void bind_parallel(py::module_& module) {
  py::enum_<graph::Mode>(module, "Mode")
      .value("INDEPENDENT", graph::Mode::kIndependent)
      .value("REPLICAS", graph::Mode::kReplicas)
      .value("SPMD", graph::Mode::kSpmd);
  module.def("mode", graph::mode);
  module.def("set_mode", graph::set_mode, ReleaseGil());
  bind_watchdog(module);
  bind_shardings(module);
}

}  // namespace podling
