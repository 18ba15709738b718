// The bindings for many devices: modes, shardings and the store.
#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

#include <torch/csrc/distributed/c10d/Store.hpp>

#include "aten/device.h"
#include "aten/sharding.h"
#include "aten/storage.h"
#include "python/bindings.h"

namespace podling {
namespace {

using hlo::Ints;
using hlo::Sharding;
using hlo::ShardingPtr;

constexpr auto kInterned = py::return_value_policy::reference;

class TorchStore : public runtime::KeyValueStore {
 public:
  explicit TorchStore(c10::intrusive_ptr<c10d::Store> store) : store_(std::move(store)) {}

  void put(const std::string& key, const std::string& value) override { store_->set(key, value); }

  // Polls, because a store that waits serves no other thread meanwhile.
  std::optional<std::string> get(const std::string& key,
                                 std::chrono::milliseconds patience) override {
    const auto deadline = std::chrono::steady_clock::now() + patience;
    while (!store_->check({key})) {
      if (std::chrono::steady_clock::now() >= deadline) return std::nullopt;
      std::this_thread::sleep_for(std::chrono::milliseconds(10));
    }
    return store_->get_to_str(key);
  }

 private:
  c10::intrusive_ptr<c10d::Store> store_;
};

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
  module.def(
      "sharding_of", [](const at::Tensor& tensor) { return aten::sharding_of(tensor); }, kInterned);
  module.def("placement", wrap_pybind_function_no_gil(placement), kInterned);
  module.def("prefetch", wrap_pybind_function_no_gil(aten::prefetch));
  module.def("local_shards", wrap_pybind_function_no_gil(aten::local_shards));
  module.def("load_local_shards", wrap_pybind_function_no_gil(aten::load_local_shards));
}

}  // namespace

std::shared_ptr<runtime::KeyValueStore> adopt_store(const py::object& store) {
  return std::make_shared<TorchStore>(store.cast<c10::intrusive_ptr<c10d::Store>>());
}

void bind_parallel(py::module_& module) {
  py::enum_<graph::Mode>(module, "Mode")
      .value("INDEPENDENT", graph::Mode::kIndependent)
      .value("REPLICAS", graph::Mode::kReplicas)
      .value("SPMD", graph::Mode::kSpmd);
  module.def("mode", graph::mode);
  module.def("set_mode", graph::set_mode, ReleaseGil());
  module.def(
      "fingerprints", [] { return graph::device(aten::current_device()).fingerprints(); },
      ReleaseGil());
  bind_shardings(module);
}

}  // namespace podling
