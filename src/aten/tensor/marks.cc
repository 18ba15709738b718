#include "aten/tensor/marks.h"

#include <torch/csrc/autograd/functions/accumulate_grad.h>

#include <map>
#include <mutex>
#include <unordered_set>

#include "aten/tensor/sharding.h"
#include "aten/tensor/storage.h"
#include "graph/cache.h"
#include "graph/engine.h"

namespace podling::aten {
namespace {

using WeakTensor = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;

struct Held {
  std::mutex mutex;
  std::map<WeakTensor, hlo::ShardingPtr> marks;
};
Held& held = graph::immortal<Held>();

}  // namespace

bool can_be_marked(const at::Tensor& tensor) {
  static const c10::DispatchKeySet wrappers{
      c10::DispatchKey::Python, c10::DispatchKey::Functionalize, c10::DispatchKey::FuncTorchBatched,
      c10::DispatchKey::FuncTorchGradWrapper, c10::DispatchKey::ZeroTensor};
  return !tensor.key_set().has_any(wrappers) && tensor.has_storage() && tensor.is_xla();
}

hlo::ShardingPtr mark_of(const at::Tensor& tensor) {
  return graph::mode() == graph::Mode::kSpmd && can_be_marked(tensor) ? sharding_of(tensor)
                                                                      : nullptr;
}

hlo::ShardingPtr take_mark(const at::Tensor& tensor) {
  if (graph::mode() != graph::Mode::kSpmd) return nullptr;
  const hlo::ShardingPtr own = mark_of(tensor);
  const std::scoped_lock lock(held.mutex);
  const auto entry = held.marks.extract(WeakTensor(tensor.getIntrusivePtr()));
  return own == nullptr && entry ? entry.mapped() : own;
}

void give_mark(const at::Tensor& owner, const at::Tensor& contents, hlo::ShardingPtr mark) {
  if (mark == nullptr) return;
  if (can_be_marked(contents) && contents.numel() > 0 && contents.dim() == std::ssize(mark->axes)) {
    if (covers_storage(contents)) {
      if (cell_of(contents).sharding == nullptr) mark_sharding(contents, mark);
      return;
    }
    // A copy would no longer see what is written to the larger tensor.
    TORCH_WARN("a sharded tensor has been set to a view of another, and a view cannot be split on ",
               "its own. To keep the sharding, assign view.clone().");
  }
  const std::scoped_lock lock(held.mutex);
  std::erase_if(held.marks, [](const auto& entry) { return entry.first.expired(); });
  held.marks.insert_or_assign(WeakTensor(owner.getIntrusivePtr()), mark);
}

std::vector<at::Tensor> marked_leaves(const std::vector<at::Tensor>& outputs) {
  torch::autograd::edge_list roots;
  roots.reserve(outputs.size());
  for (const at::Tensor& output : outputs) {
    roots.push_back(torch::autograd::impl::gradient_edge(output));
  }
  std::vector<at::Tensor> leaves;
  std::unordered_set<const torch::autograd::Node*> seen = {nullptr};
  std::vector<const torch::autograd::edge_list*> pending = {&roots};
  while (!pending.empty()) {
    const torch::autograd::edge_list& edges = *pending.back();
    pending.pop_back();
    for (const torch::autograd::Edge& edge : edges) {
      const torch::autograd::Node* node = edge.function.get();
      if (!seen.insert(node).second) continue;
      pending.push_back(&node->next_edges());
      const auto* leaf = dynamic_cast<const torch::autograd::AccumulateGrad*>(node);
      if (leaf != nullptr && mark_of(leaf->variable) != nullptr) leaves.push_back(leaf->variable);
    }
  }
  return leaves;
}

}  // namespace podling::aten
