#include "graph/execution/device_group.h"

#include <algorithm>
#include <condition_variable>
#include <cstring>
#include <set>

#include "graph/cache.h"
#include "graph/execution/uploads.h"
#include "graph/metrics.h"
#include "hlo/ops/uneven.h"
#include "runtime/cache/disk_cache.h"
#include "runtime/process.h"

namespace podling::graph {
namespace {

std::unique_ptr<runtime::Executable> load_or_compile(runtime::Client& client,
                                                     const std::string& module,
                                                     const runtime::CompileOptions& options) {
  const auto cache = runtime::disk_cache();
  if (!cache || client.compiler_version().empty()) return client.compile(module, options);
  const std::string key = cache->key(client, module, options);
  std::unique_ptr<runtime::Executable> executable = cache->load(key, client, options);
  count(executable ? "PersistentCacheHit" : "PersistentCacheMiss");
  if (executable) return executable;
  executable = client.compile(module, options);
  cache->store(key, *executable);
  return executable;
}

runtime::HostArray shard_of(const runtime::HostArray& array, hlo::ShardingPtr sharding,
                            int64_t partition) {
  if (sharding == nullptr) return array;
  const hlo::Ints& shape = array.type.shape;
  runtime::HostArray block = array.block(shard_start(sharding, shape, partition),
                                         shard_extent(sharding, shape, partition));
  const hlo::Type type{array.type.dtype, shard_shape(sharding, shape)};
  if (block.type == type) return block;
  runtime::HostArray padded = runtime::HostArray::allocate(type);
  std::memset(padded.bytes.get(), 0, type.bytes());
  padded.set_block(hlo::Ints(shape.size()), block);
  return padded;
}

}  // namespace

hlo::Target target_of(const runtime::Client& client, Mode mode) {
  using enum hlo::Platform;
  const std::string& name = client.platform();
  hlo::Target target{name == "cpu" ? kCpu : name == "cuda" ? kCuda : name == "tpu" ? kTpu : kOther};
  if (client.local_devices().empty()) return target;
  const runtime::DeviceInfo& device = client.local_devices()[0];
  target.kind = device.kind;
  target.memory_bytes = client.memory_stats(0).limit.value_or(target.memory_bytes);
  if (const auto found = device.attributes.find("compute_capability");
      found != device.attributes.end() && std::holds_alternative<std::string>(found->second)) {
    const auto& version = std::get<std::string>(found->second);
    target.compute_capability = 10 * std::stoi(version) + (version.back() - '0');
  }
  if (target.platform == kCpu && runtime::flag("PODLING_INTERPRET_KERNELS")) {
    return {.platform = kTpu, .kind = "TPU v5 lite", .interpreted = true};
  }
  // XLA could not split such a call, and replicas need the cores for themselves.
  target.calls_host = client.calls_host() && mode == Mode::kIndependent;
  return target;
}

DeviceGroup::DeviceGroup(runtime::Client& client, int device, Mode mode)
    : client_(&client),
      mode_(mode),
      target_(target_of(client, mode)),
      partitioned_(mode == Mode::kSpmd && client.global_devices().size() > 1) {
  const auto& all = client.global_devices();
  for (int index = 0; index < std::ssize(client.local_devices()); ++index) {
    if (!partitioned_ && index != device) continue;
    const int id = client.local_devices()[index].id;
    devices_.push_back(index);
    partitions_.push_back(std::ranges::find(all, id, &runtime::DeviceInfo::id) - all.begin());
  }
}

int64_t DeviceGroup::large_logits_count() const {
  return target_.large_logits_bytes() / 4 *
         (partitioned_ ? std::ssize(client_->global_devices()) : 1);
}

bool DeviceGroup::depends_on_others(bool communicates) const {
  return communicates || (partitioned_ && devices_.size() < client_->global_devices().size());
}

DeviceGroupPtr DeviceGroup::among(hlo::Ints replicas) const {
  const auto group = std::make_shared<DeviceGroup>(*this);
  group->subgroup_ = std::move(replicas);
  return group;
}

int64_t DeviceGroup::replica_count() const {
  return subgroup_.empty() ? std::ssize(client_->global_devices()) : std::ssize(subgroup_);
}

std::shared_ptr<const runtime::Executable> DeviceGroup::compile(const std::string& module,
                                                                const hlo::Signature& signature,
                                                                bool communicates) const {
  runtime::CompileOptions options{
      {client_->local_devices()[devices_[0]].id},
      partitioned_,
      client_->platform() == "tpu" && signature.arguments.size() > runtime::kMostTpuParameters,
      signature};
  if (communicates || partitioned_) {
    options.device_ids.clear();
    for (int64_t i = 0; i < replica_count(); ++i) {
      options.device_ids.push_back(
          client_->global_devices()[subgroup_.empty() ? i : subgroup_[i]].id);
    }
  }
  if (!communicates || client_->local_devices().size() == 1) {
    return load_or_compile(*client_, module, options);
  }

  // Within a process, XLA lets only the replicas of one executable meet.
  using Key = std::tuple<runtime::Client*, std::string, hlo::Ints>;
  struct Shared {
    std::weak_ptr<const runtime::Executable> executable;
    bool is_compiling = false;
  };
  static auto& mutex = immortal<std::mutex>();
  static auto& compiled = immortal<std::condition_variable>();
  static auto& shared = immortal<std::map<Key, Shared>>();
  const Key key{client_, module, subgroup_};
  std::unique_lock lock(mutex);
  std::erase_if(shared, [](const auto& entry) {
    return !entry.second.is_compiling && entry.second.executable.expired();
  });
  compiled.wait(lock, [&] { return !shared[key].is_compiling; });
  std::shared_ptr<const runtime::Executable> executable = shared[key].executable.lock();
  if (executable) return executable;
  shared[key].is_compiling = true;
  lock.unlock();  // a client in Python waits for the GIL
  std::exception_ptr error;
  try {
    executable = load_or_compile(*client_, module, options);
  } catch (...) {
    error = std::current_exception();
  }
  lock.lock();
  shared[key] = {executable};
  compiled.notify_all();
  if (error) std::rethrow_exception(error);
  return executable;
}

runtime::Buffers DeviceGroup::upload(const runtime::HostArray& array,
                                     hlo::ShardingPtr sharding) const {
  runtime::Buffers buffers;
  for (size_t i = 0; i < devices_.size(); ++i) {
    buffers.push_back(
        upload_shard(*this, i, shard_of(array, sharding, partitions_[i]), array.type, sharding));
  }
  return buffers;
}

bool DeviceGroup::holds_all(hlo::ShardingPtr sharding) const {
  if (sharding == nullptr) return true;
  std::set<hlo::Ints> tiles;
  for (const int64_t partition : partitions_) tiles.insert(sharding->tile_of(partition));
  return std::ssize(tiles) == hlo::product(sharding->tile_counts());
}

runtime::HostArray DeviceGroup::download(const runtime::Buffers& buffers, const hlo::Type& type,
                                         hlo::ShardingPtr sharding) const {
  if (sharding == nullptr) return client_->download(*buffers.at(0), type);
  const runtime::HostArray whole = runtime::HostArray::allocate(type);
  const hlo::Type shard{type.dtype, shard_shape(sharding, type.shape)};
  std::set<hlo::Ints> done;
  for (size_t i = 0; i < buffers.size(); ++i) {
    const auto [start, is_new] = done.insert(shard_start(sharding, type.shape, partitions_[i]));
    if (!is_new) continue;
    const runtime::HostArray padded = client_->download(*buffers[i], shard);
    whole.set_block(*start, padded.block(hlo::Ints(type.shape.size()),
                                         shard_extent(sharding, type.shape, partitions_[i])));
  }
  return whole;
}

}  // namespace podling::graph
