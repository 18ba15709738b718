// What autograd's state and an op's operands tell of the user's loop.
#pragma once

#include <ATen/core/TensorBase.h>
#include <c10/util/ArrayRef.h>

#include "graph/device.h"

namespace podling::aten {

using Operands = c10::ArrayRef<const at::TensorBase*>;

// Whether it is a leaf that requires a gradient, or a view of one.
bool is_parameter(const at::TensorBase* tensor);
// Whether this thread is running a backward pass.
bool in_backward_pass();

// Of an op that is about to be recorded on `device`.
graph::Role role_of(Operands operands, const graph::Device& device);
// Adds that the op, which `kind` stands for, multiplies `input` by a weight or looks it up in one.
void add_weight(graph::Role& role, const at::TensorBase& weight, const at::TensorBase& input,
                const void* kind);

}  // namespace podling::aten
