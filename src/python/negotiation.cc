// The bindings for what replicas negotiate, over the job's store.
#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

#include <algorithm>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "aten/replay/replay.h"
#include "aten/tensor/access.h"
#include "aten/tensor/device.h"
#include "graph/negotiation/connection.h"
#include "graph/negotiation/negotiator.h"
#include "python/bindings.h"

namespace podling {
namespace {

using StorePtr = c10::intrusive_ptr<c10d::Store>;

class StoreQueues : public graph::Queues {
 public:
  explicit StoreQueues(StorePtr store) : store_(std::move(store)) {}

  // A byte comes first, so that no message is empty.
  void push(const std::string& name, const graph::Words& message) override {
    std::vector<uint8_t> bytes(1 + message.size() * sizeof(int64_t));
    std::ranges::copy(std::as_bytes(std::span(message)),
                      std::as_writable_bytes(std::span(bytes)).begin() + 1);
    store_->queuePush(name, bytes);
  }

  graph::Words pop(const std::string& name) override {
    const std::vector<uint8_t> bytes = store_->queuePop(name, /*block=*/true);
    graph::Words message(bytes.size() / sizeof(int64_t));
    std::ranges::copy(std::as_bytes(std::span(bytes).last(message.size() * sizeof(int64_t))),
                      std::as_writable_bytes(std::span(message)).begin());
    return message;
  }

 private:
  StorePtr store_;
};

// `vector` has a value of its own, which this starts to compute.
graph::TransferPtr post(const at::Tensor& vector, bool is_send, std::optional<int64_t> peer,
                        int64_t channel, std::string what) {
  graph::Device& device = aten::graph_device(vector);
  if (aten::Recorder* recorder = aten::Recorder::active()) recorder->note_read();
  const graph::ValuePtr value = aten::read_value(aten::begin_op(vector.device()).tape, vector);
  aten::raising_as_pytorch([&] { device.flush("transfer"); });
  const auto transfer = std::make_shared<graph::Transfer>();
  transfer->what = std::move(what);
  transfer->is_send = is_send;
  transfer->peer = peer.value_or(graph::kAnyPeer);
  transfer->data = device.data(*value);
  device.negotiator().post(transfer, channel);
  return transfer;
}

// Returns the peer. What has been received becomes the value of `vector`.
int64_t complete(const graph::TransferPtr& transfer, const at::Tensor& vector) {
  graph::Device& device = aten::graph_device(vector);
  device.negotiator().wait(transfer);
  if (const graph::DataPtr data = std::exchange(transfer->data, nullptr)) {
    aten::write(device.lock().tape, vector, std::make_shared<graph::Value>(data->type.dtype, data));
  }
  return transfer->peer;
}

// What a thread of the device waits for, why it never will come, and a count of responses.
std::tuple<std::string, std::string, int64_t> status(int device) {
  const auto [awaited, responses] = graph::device(device).negotiator().status();
  if (!awaited) return {"", "", responses};
  const graph::Response::Kind kind = awaited->response;
  const char* refusal = kind == graph::Response::kDiffers    ? "differs"
                        : kind == graph::Response::kPeerLeft ? "left"
                                                             : "";
  return {awaited->what, refusal, responses};
}

}  // namespace

void bind_negotiation(py::module_& module) {
  using torch::wrap_pybind_function_no_gil;
  module.def("connect_replicas", [](const py::object& connection, bool coordinates) {
    const auto open = [store = connection.cast<StorePtr>()] {
      return std::make_unique<StoreQueues>(store->clone());
    };
    const py::gil_scoped_release no_gil;
    graph::connect(open, coordinates);
  });
  module.def("disconnect_replicas", wrap_pybind_function_no_gil(graph::disconnect));
  module.def("offer_if_idle", wrap_pybind_function_no_gil(+[] {
               for (const auto& it : graph::started_devices()) it->negotiator().offer_if_idle();
             }));
  module.def("leave_replicas", wrap_pybind_function_no_gil(+[](int device) {
               aten::raising_as_pytorch([&] { graph::device(device).negotiator().leave(); });
             }));
  module.def("negotiation_status", status, ReleaseGil());

  py::class_<graph::Transfer, graph::TransferPtr>(module, "Transfer")
      .def_property_readonly("is_settled", [](const graph::Transfer& it) {
        return it.is_settled.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
      });
  module.def("post_transfer", wrap_pybind_function_no_gil(post));
  module.def("complete_transfer", wrap_pybind_function_no_gil(complete));
}

}  // namespace podling
