// A mark lives in a storage. These keep it with a weight that gets another, and find the weights
// whose gradients lack it.
#pragma once

#include <ATen/core/Tensor.h>

#include "hlo/ops/sharding.h"

namespace podling::aten {

// Whether it is on xla, and no fake tensor or wrapper.
bool can_be_marked(const at::Tensor& tensor);
// As sharding_of, but for any tensor.
hlo::ShardingPtr mark_of(const at::Tensor& tensor);

// Its mark, or else the one that it has been holding, which it then forgets.
hlo::ShardingPtr take_mark(const at::Tensor& tensor);
// Marks the new `contents` of `owner`, unless they have a mark. If they cannot take it, as on the
// CPU, `owner` holds it for its next.
void give_mark(const at::Tensor& owner, const at::Tensor& contents, hlo::ShardingPtr mark);

// The marked leaves that a backward pass from `outputs` reaches.
std::vector<at::Tensor> marked_leaves(const std::vector<at::Tensor>& outputs);

}  // namespace podling::aten
