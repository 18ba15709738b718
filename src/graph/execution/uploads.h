// Digests of the values that several SPMD hosts each upload, which the watchdog compares.
#pragma once

#include "graph/execution/device_group.h"
#include "graph/recording/step.h"

namespace podling::graph {

struct Upload {
  std::string place;  // equal on the hosts that must agree
  std::string what;
  uint64_t digest;
};

// Uploads one device's shard, which keeps its digest if another host holds the same tile.
runtime::BufferPtr upload_shard(const DeviceGroup& group, size_t device,
                                const runtime::HostArray& shard, const hlo::Type& whole,
                                hlo::ShardingPtr sharding);

// Gives a stack the digests of the rows that were copied into it, which no program will take.
runtime::Buffers with_digests(runtime::Buffers stack, std::span<const runtime::Buffers> rows);

// Before each launch of a partitioned group. `inputs` are those of the step that its program takes.
void note_uploads(const Step& step, std::span<const size_t> inputs,
                  std::span<const runtime::Launch> launches);
// What the n-th launch was the first to use, as far as it has been kept.
std::vector<Upload> uploads_of(uint64_t n);

}  // namespace podling::graph
