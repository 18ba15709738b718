#include "graph/program/program_cache.h"

#include <algorithm>

#include "graph/program/offsets.h"
#include "runtime/process.h"

namespace podling::graph {

struct ProgramCache::Loaded {
  ProgramPtr program;
  int device;
  int64_t code_bytes;
  std::atomic<uint64_t> last_use;
};

namespace {

using LoadedPtr = std::shared_ptr<ProgramCache::Loaded>;

constexpr size_t kMostBodies = 1024;
constexpr size_t kMostVariants = 16;
// A loop may need these all the time, so they stay whatever they hold.
constexpr size_t kFewestPrograms = 8;
// What XLA keeps of a program on the host is some tens of times its text.
constexpr int64_t kMostTextBytes = int64_t{64} << 20;
constexpr int64_t kMemoryToCode = 16;

struct Residents {
  std::mutex mutex;
  std::vector<LoadedPtr> programs;
  std::atomic<uint64_t> clock = 0;
};
Residents& residents = immortal<Residents>();

// Takes out those used least lately, until the rest are few and small enough. It returns them, as
// unloading may wait for Python.
std::vector<LoadedPtr> evict(bool some_anyway, int64_t most_code_bytes) {
  const std::scoped_lock lock(residents.mutex);
  std::vector<std::pair<uint64_t, LoadedPtr>> by_use;
  for (LoadedPtr& it : std::exchange(residents.programs, {})) by_use.emplace_back(it->last_use, it);
  std::ranges::sort(by_use, std::greater());

  const size_t most = some_anyway ? by_use.size() * 3 / 4 : kMostBodies;
  std::vector<LoadedPtr> evicted;
  std::map<int, int64_t> code_bytes;
  int64_t text_bytes = 0;
  for (const auto& [last_use, loaded] : by_use) {
    text_bytes += loaded->program->text_bytes;
    code_bytes[loaded->device] += loaded->code_bytes;
    const size_t count = residents.programs.size();
    const bool fits = count < most && text_bytes <= kMostTextBytes &&
                      code_bytes[loaded->device] <= most_code_bytes;
    (fits || count < kFewestPrograms ? residents.programs : evicted).push_back(loaded);
  }
  return evicted;
}

std::weak_ptr<ProgramCache::Loaded> keep_loaded(ProgramPtr program, const DeviceGroup& group) {
  const int64_t code_bytes = program->executable->code_bytes();
  const auto loaded = std::make_shared<ProgramCache::Loaded>(std::move(program), group.devices()[0],
                                                             code_bytes, ++residents.clock);
  {
    const std::scoped_lock lock(residents.mutex);
    residents.programs.push_back(loaded);
  }
  // On the CPU, each kernel of a program takes a few memory maps.
  const int64_t most_code_bytes = group.target().memory_bytes / kMemoryToCode;
  while (!evict(runtime::is_short_of_memory_maps(), most_code_bytes).empty()) {
  }
  return loaded;
}

// Everything that a program depends on, except its outputs and offsets. Empty while that is
// unknown.
std::vector<int32_t> key_of(const Step& step) {
  std::vector<int32_t> key = step.code;
  // A part of a step may have inputs that no op reads, and the status comes after them.
  key.push_back(static_cast<int32_t>(step.inputs.size()));
  for (int32_t i = 0; i < std::ssize(step.inputs); ++i) {
    if (step.inputs[i].is_offloaded()) key.insert(key.end(), {INT32_MAX - 1, i});
  }
  if (step.communicates) {
    for (const int64_t replica : step.group->subgroup()) {
      key.insert(key.end(), {INT32_MAX, static_cast<int32_t>(replica)});
    }
  }
  if (!step.group->partitioned()) return key;
  key.push_back(INT32_MIN);
  for (const Step::Input& input : step.inputs) {
    const std::optional<hlo::ShardingPtr> sharding = input.sharding();
    if (!sharding) return {};
    const auto address = reinterpret_cast<uint64_t>(*sharding);
    key.insert(key.end(), {static_cast<int32_t>(address), static_cast<int32_t>(address >> 32)});
  }
  return key;
}

}  // namespace

ProgramCache::ProgramCache() : variants_(kMostBodies) {}

ProgramPtr ProgramCache::find(const Step& step) {
  LoadedPtr best;
  for (const Variant& variant : variants_.find(key_of(step))) {
    const LoadedPtr loaded = variant.loaded.lock();
    if (loaded && loaded->program->serves(step) &&
        (!best || loaded->program->results.size() < best->program->results.size()) &&
        variant.offsets->admit(step)) {
      best = loaded;
    }
  }
  if (!best) return nullptr;
  best->last_use = ++residents.clock;
  return best->program;
}

void ProgramCache::insert(const Step& step, OffsetsPtr offsets, ProgramPtr program) {
  std::vector<int32_t> key = key_of(step);
  if (key.empty()) return;
  std::vector<Variant> variants = variants_.find(key);
  std::erase_if(variants, [](const Variant& variant) { return variant.loaded.expired(); });
  if (variants.size() == kMostVariants) variants.erase(variants.begin());
  variants.push_back({std::move(offsets), keep_loaded(std::move(program), *step.group)});
  variants_.insert(std::move(key), std::move(variants));
}

}  // namespace podling::graph
