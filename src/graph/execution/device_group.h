#pragma once

#include "hlo/ir/target.h"
#include "runtime/client.h"

namespace podling::graph {

// How the devices of a job relate.
enum class Mode : uint8_t {
  kIndependent,
  kReplicas,  // each records its own steps, and they meet in collectives
  kSpmd,      // all of them stand behind xla:0
};

hlo::Target target_of(const runtime::Client& client, Mode mode);

// The physical devices behind one xla device. Each holds one buffer of every array.
class DeviceGroup {
 public:
  DeviceGroup(runtime::Client& client, int device, Mode mode);

  runtime::Client& client() const { return *client_; }
  Mode mode() const { return mode_; }
  const hlo::Target& target() const { return target_; }
  // So many logits are large even when all devices share them.
  int64_t large_logits_count() const;
  // Those of this process, as the client numbers them, and the partition that each runs.
  const std::vector<int>& devices() const { return devices_; }
  const hlo::Ints& partitions() const { return partitions_; }
  bool partitioned() const { return partitioned_; }
  // Whether other processes or threads take part in a program.
  bool depends_on_others(bool communicates) const;
  // For programs with collectives that only these ascending replicas run.
  std::shared_ptr<const DeviceGroup> among(hlo::Ints replicas) const;
  // Empty if all run them.
  const hlo::Ints& subgroup() const { return subgroup_; }
  int64_t replica_count() const;

  // Threads that compile equal programs with collectives get one executable.
  std::shared_ptr<const runtime::Executable> compile(const std::string& module,
                                                     const hlo::Signature& signature,
                                                     bool communicates) const;

  runtime::Buffers upload(const runtime::HostArray& array, hlo::ShardingPtr sharding) const;
  // Whether this process holds every tile.
  bool holds_all(hlo::ShardingPtr sharding) const;
  runtime::HostArray download(const runtime::Buffers& buffers, const hlo::Type& type,
                              hlo::ShardingPtr sharding) const;

 private:
  runtime::Client* client_;
  Mode mode_;
  hlo::Target target_;
  bool partitioned_;
  std::vector<int> devices_;
  hlo::Ints partitions_;
  hlo::Ints subgroup_;
};
using DeviceGroupPtr = std::shared_ptr<const DeviceGroup>;

}  // namespace podling::graph
