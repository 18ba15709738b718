// What mark_sharding does to a tensor, and where its elements really are.
#pragma once

#include <ATen/core/Tensor.h>

#include "graph/recording/value.h"

namespace podling::aten {

// Splits the tensor, and keeps it so through later writes. Null replicates it and drops the mark.
void mark_sharding(const at::Tensor& tensor, hlo::ShardingPtr sharding);

// Puts the tensor's elements on its devices now, and returns them. Null if it has none.
graph::DataPtr make_resident(const at::Tensor& tensor);
// The same, only for a tensor that waits on the host. It touches no tape.
void prefetch(const at::Tensor& tensor);

// From the end of this step on, the tensor lies in the host's memory between programs, if the step
// has written it and the target can do so.
void offload(const at::Tensor& tensor);

// CPU copies of what one device of this process holds, or each.
at::Tensor local_shard(const at::Tensor& tensor, size_t device);
std::vector<at::Tensor> local_shards(const at::Tensor& tensor);
// The reverse. The tensor must be dense and marked.
void load_local_shards(const at::Tensor& tensor, const std::vector<at::Tensor>& shards);

}  // namespace podling::aten
