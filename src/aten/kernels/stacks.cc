// What a tape must look like for graph/stacks/ to find the same op for each layer's weight.
#include <torch/library.h>

#include "aten/dispatch/dispatcher.h"
#include "aten/dispatch/record.h"
#include "graph/stacks/stacks.h"

namespace podling::aten {
namespace {

void stack_each(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  graph::stacks_layers = true;
  record(op, stack);
}

// As one op for each parameter.
void fused_optimizer(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  if (!graph::stacks_layers) return record(op, stack);
  const torch::jit::Stack arguments = torch::jit::pop(*stack, op.schema().arguments().size());
  const size_t count = arguments[0].toListRef().size();
  for (const c10::IValue& it : arguments) {
    const size_t own = it.isList() ? it.toListRef().size() : 0;
    TORCH_CHECK(own == 0 || own == count, op.schema().name(), ": the lists differ in length");
  }
  SharedScalars shared;
  for (size_t i = 0; i < count; ++i) {
    torch::jit::Stack own = arguments;
    for (c10::IValue& it : own) {
      if (it.isList() && !it.toListRef().empty()) it = std::vector{it.toListRef()[i].toTensor()};
    }
    record(op, &own);
  }
}

TORCH_LIBRARY_IMPL(podling, XLA, library) { impl_boxed<stack_each>(library, {"stack_each"}); }

TORCH_LIBRARY_IMPL(aten, XLA, library) {
  for (const std::string name :
       {"_fused_adam_", "_fused_adamw_", "_fused_sgd_", "_fused_adagrad_"}) {
    impl_boxed<fused_optimizer>(library, {name.c_str(), (name + ".tensor_lr").c_str()});
  }
}

}  // namespace
}  // namespace podling::aten
