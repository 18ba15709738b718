#include "graph/execution/uploads.h"

#include <algorithm>
#include <map>

#include "graph/cache.h"

namespace podling::graph {
namespace {

constexpr uint64_t kKeptLaunches = 1024;

// The deleter of a buffer that has a digest.
struct Digested {
  void operator()(runtime::Buffer* /*buffer*/) { buffer.reset(); }

  runtime::BufferPtr buffer;
  std::optional<Upload> upload;  // until a program takes the buffer
};

struct Log {
  std::mutex mutex;
  uint64_t count = 0;
  std::map<uint64_t, std::vector<Upload>> by_launch;
};
Log& kept = immortal<Log>();

// Empty unless this is the host's first device with its tile, and another host has that tile too.
std::string shared_tile(const DeviceGroup& group, size_t device, hlo::ShardingPtr sharding) {
  if (!group.depends_on_others(false)) return {};
  const hlo::Ints& own = group.partitions();
  const auto tile_of = [&](int64_t it) { return sharding ? sharding->tile_of(it) : hlo::Ints(); };
  const hlo::Ints tile = tile_of(own[device]);
  const auto has_tile = [&](int64_t partition) { return tile_of(partition) == tile; };
  const int64_t tiles = sharding ? hlo::product(sharding->tile_counts()) : 1;
  const int64_t copies = std::ssize(group.client().global_devices()) / tiles;
  if (std::ranges::count_if(own, has_tile) == copies ||
      *std::ranges::find_if(own, has_tile) != own[device]) {
    return {};
  }
  return "tile " + hlo::to_string(tile);
}

}  // namespace

runtime::BufferPtr upload_shard(const DeviceGroup& group, size_t device,
                                const runtime::HostArray& shard, const hlo::Type& whole,
                                hlo::ShardingPtr sharding) {
  runtime::BufferPtr buffer = group.client().upload(shard, group.devices()[device]);
  std::string tile = shared_tile(group, device, sharding);
  if (tile.empty()) return buffer;
  const std::string_view bytes(reinterpret_cast<const char*>(shard.bytes.get()),
                               shard.type.bytes());
  Upload upload{std::move(tile), "a tensor of shape " + hlo::to_string(whole.shape),
                std::hash<std::string_view>()(bytes)};
  return {buffer.get(), Digested{buffer, std::move(upload)}};
}

runtime::Buffers with_digests(runtime::Buffers stack, std::span<const runtime::Buffers> rows) {
  for (size_t shard = 0; shard < stack.size(); ++shard) {
    std::optional<Upload> all;
    for (const runtime::Buffers& row : rows) {
      const auto* digested = std::get_deleter<Digested>(row[shard]);
      if (digested == nullptr || !digested->upload) continue;
      if (!all) all = digested->upload;
      all->digest = HashWords()(std::array{all->digest, digested->upload->digest});
    }
    if (all) stack[shard] = {stack[shard].get(), Digested{stack[shard], std::move(all)}};
  }
  return stack;
}

void note_uploads(const Step& step, std::span<const size_t> inputs,
                  std::span<const runtime::Launch> launches) {
  std::vector<Upload> uploads;
  std::vector<uint64_t> numbers;
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (inputs[i] >= step.inputs.size()) continue;  // the status of the step before
    if (const Step::Input& input = step.inputs[inputs[i]]; !input.data) {
      numbers.insert(numbers.end(), input.scalar.bits.begin(), input.scalar.bits.end());
      continue;
    }
    for (const runtime::Launch& launch : launches) {
      auto* digested = std::get_deleter<Digested>(launch.arguments[i]);
      if (digested == nullptr || !digested->upload) continue;
      uploads.push_back(*std::exchange(digested->upload, std::nullopt));
      uploads.back().place += hlo::format(" of input {}", i);
    }
  }
  uploads.push_back({"numbers", "a number or the device's seed", HashWords()(numbers)});

  const std::scoped_lock lock(kept.mutex);
  kept.by_launch[++kept.count] = std::move(uploads);
  kept.by_launch.erase(kept.count - kKeptLaunches);
}

std::vector<Upload> uploads_of(uint64_t n) {
  const std::scoped_lock lock(kept.mutex);
  const auto found = kept.by_launch.find(n);
  return found == kept.by_launch.end() ? std::vector<Upload>() : found->second;
}

}  // namespace podling::graph
