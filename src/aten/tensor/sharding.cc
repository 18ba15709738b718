#include "aten/tensor/sharding.h"

#include "aten/replay/replay.h"
#include "aten/tensor/access.h"
#include "aten/tensor/device.h"
#include "aten/tensor/dtype.h"
#include "aten/tensor/storage.h"
#include "aten/tensor/transfer.h"
#include "graph/execution/uploads.h"

namespace podling::aten {
namespace {

// Null unless the tensor is a host copy that no program has taken yet.
graph::DataPtr on_host(const at::Tensor& tensor) {
  const Cell cell = look_up_cell(tensor);
  const graph::DataPtr data =
      cell.matches(tensor) ? graph_device(tensor).data(*cell.value) : nullptr;
  return data && data->host().bytes ? data : nullptr;
}

void apply(const at::Tensor& tensor, hlo::ShardingPtr sharding) {
  Cell& cell = cell_of(tensor);
  const bool is_whole = covers_storage(tensor) && !tensor.is_conj() && !tensor.is_neg();
  if (is_whole && !cell.value) {
    cell.take_layout(tensor);
    cell.sharding = sharding;
    return;
  }
  // Loader threads mark batches, and must not cut the tape.
  const auto recording = on_host(tensor) ? graph_device(tensor).lock() : begin_op(tensor.device());
  graph::ValuePtr value = read_value(recording.tape, tensor);
  if (is_whole) {
    if (!cell.has_layout_of(tensor)) cell.value = nullptr;
    cell.take_layout(tensor);
    cell.sharding = sharding;
  } else {
    value = constrain(recording.tape, std::move(value), tensor.sizes(), sharding);
  }
  write(recording.tape, tensor, std::move(value));
}

at::Tensor download_shard(const graph::Data& data, const runtime::Buffer& shard,
                          c10::ScalarType dtype) {
  return as_tensor(graph::client().download(shard, {data.type.dtype, shard.shape()})).to(dtype);
}

}  // namespace

void mark_sharding(const at::Tensor& tensor, hlo::ShardingPtr sharding) {
  const size_t count = graph::client().global_devices().size();
  TORCH_CHECK(graph::mode() == graph::Mode::kSpmd, "sharding needs SPMD. Call use_spmd() first.");
  TORCH_CHECK(sharding == nullptr || (std::ssize(sharding->axes) == tensor.dim() &&
                                      sharding->mesh.partitions.size() == count),
              "the sharding does not fit the tensor or the devices");
  if (tensor.numel() == 0) return;
  if (sharding != nullptr) {
    apply(tensor, sharding);
    return;
  }
  const auto size = static_cast<int64_t>(count);
  apply(tensor,
        hlo::intern({{{size}, hlo::range(size), {}}, std::vector<hlo::Ints>(tensor.dim())}));
  if (cell_of(tensor).has_layout_of(tensor)) cell_of(tensor).sharding = nullptr;
}

graph::DataPtr make_resident(const at::Tensor& tensor) {
  if (tensor.numel() == 0) return nullptr;
  if (Recorder* recorder = Recorder::active()) recorder->note_read();
  const graph::ValuePtr value = read_value(begin_op(tensor.device()).tape, tensor);
  graph::Device& device = graph_device(tensor);
  graph::DataPtr data = raising_as_pytorch([&] { return device.compute(value); });
  runtime::Buffers buffers = resident(*data, *device.group());
  if (!data->row.stack) return data;
  const auto copy = std::make_shared<graph::Data>(data->type);
  copy->place(data->sharding().value_or(nullptr));
  copy->fill(std::move(buffers));
  return copy;
}

void prefetch(const at::Tensor& tensor) {
  if (const graph::DataPtr data = on_host(tensor)) resident(*data, *graph_device(tensor).group());
}

void offload(const at::Tensor& tensor) {
  graph::Device& device = graph_device(tensor);
  if (!device.group()->target().has_host_memory() || !graph::client().compiles_kernels()) return;
  const auto recording = device.lock();
  const graph::ValuePtr& value = cell_of(tensor).value;
  if (value && !value->data) value->offloads = true;
}

at::Tensor local_shard(const at::Tensor& tensor, size_t device) {
  const graph::DataPtr data = make_resident(tensor);
  TORCH_CHECK(data, "an empty tensor has no shards");
  return download_shard(*data, *data->buffers().at(device), tensor.scalar_type());
}

std::vector<at::Tensor> local_shards(const at::Tensor& tensor) {
  const graph::DataPtr data = make_resident(tensor);
  if (!data) return {};
  std::vector<at::Tensor> shards;
  for (const runtime::BufferPtr& buffer : data->buffers()) {
    shards.push_back(download_shard(*data, *buffer, tensor.scalar_type()));
  }
  return shards;
}

void load_local_shards(const at::Tensor& tensor, const std::vector<at::Tensor>& shards) {
  const graph::DeviceGroupPtr group = graph_device(tensor).group();
  const hlo::Type type{held_dtype(tensor.scalar_type(), tensor.dim()), tensor.sizes().vec()};
  const hlo::ShardingPtr sharding = at_boundary(sharding_of(tensor), type.shape);
  const hlo::Ints shape = shard_shape(sharding, type.shape);
  TORCH_CHECK(shards.size() == group->devices().size(), "load_local_shards_: expected ",
              group->devices().size(), " shards, one for each local device, but got ",
              shards.size());
  runtime::Buffers buffers;
  for (size_t i = 0; i < shards.size(); ++i) {
    TORCH_CHECK(shards[i].sizes() == shape, "load_local_shards_: expected shards of shape ",
                c10::IntArrayRef(shape), ", but got ", shards[i].sizes());
    const auto array = runtime::HostArray::allocate({type.dtype, shape});
    as_tensor(array).copy_(shards[i].detach());
    buffers.push_back(graph::upload_shard(*group, i, array, type, sharding));
  }
  const auto data = std::make_shared<graph::Data>(type);
  data->place(sharding);
  data->fill(std::move(buffers));
  write(graph_device(tensor).lock().tape, tensor, std::make_shared<graph::Value>(type.dtype, data));
}

}  // namespace podling::aten
