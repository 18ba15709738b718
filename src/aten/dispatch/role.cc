#include "aten/dispatch/role.h"

#include <c10/core/GradMode.h>
#include <torch/csrc/autograd/graph_task.h>

#include <algorithm>

#include "aten/tensor/storage.h"
#include "graph/cache.h"

namespace podling::aten {
bool is_parameter(const at::TensorBase* tensor) {
  return tensor->requires_grad() && (tensor->is_view() ? tensor->_base() : *tensor).is_leaf();
}

bool in_backward_pass() { return torch::autograd::get_current_graph_task_id() >= 0; }

graph::Role role_of(Operands operands, const graph::Device& device) {
  using graph::Role;
  if (in_backward_pass()) {
    return {torch::autograd::get_current_graph_task_keep_graph() ? Role::kBackward
                                                                 : Role::kLastBackward};
  }
  if (!c10::GradMode::is_enabled() ||
      std::ranges::none_of(operands, &at::TensorBase::requires_grad)) {
    return {};
  }
  return {Role::kForward, device.awaits_parameter() && std::ranges::any_of(operands, is_parameter)};
}

void add_weight(graph::Role& role, const at::TensorBase& weight, const at::TensorBase& input,
                const void* kind) {
  role.takes_parameter = true;
  const bool saves_input = role.pass == graph::Role::kForward && weight.requires_grad();
  if ((role.pass != graph::Role::kNone && !saves_input) || weight.numel() == 0) return;
  if (saves_input) role.saved = &cell_of(input).value;
  role.weight = &cell_of(weight).value;
  const graph::HashWords hash;
  role.use = hash(std::array<uint64_t, 4>{reinterpret_cast<uint64_t>(kind),
                                          static_cast<uint64_t>(weight.storage_offset()),
                                          hash(weight.sizes()), hash(weight.strides())});
}

}  // namespace podling::aten
