// What a tape must look like for graph/stacks/ to find the same op for each layer's weight.
#include <torch/library.h>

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

TORCH_LIBRARY_IMPL(podling, XLA, library) {
  library.impl("stack_each", torch::CppFunction::makeFromBoxedFunction<stack_each>());
}

TORCH_LIBRARY_IMPL(aten, XLA, library) {
  for (const std::string name :
       {"_fused_adam_", "_fused_adamw_", "_fused_sgd_", "_fused_adagrad_"}) {
    for (const std::string& overload : {name, name + ".tensor_lr"}) {
      library.impl(overload.c_str(), torch::CppFunction::makeFromBoxedFunction<fused_optimizer>());
    }
  }
}

}  // namespace
}  // namespace podling::aten
