// Takes calls from PyTorch's dispatcher, and hands calls to it.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include "hlo/ir/error.h"

namespace podling::aten {

template <c10::BoxedKernel::BoxedKernelFunction* kKernel>
void impl_boxed(torch::Library& library, c10::ArrayRef<const char*> names) {
  for (const char* name : names) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<kKernel>());
  }
}

// Of the call on top of the stack.
inline c10::ArrayRef<c10::IValue> arguments_of(const c10::OperatorHandle& op,
                                               const torch::jit::Stack& stack) {
  return torch::jit::last(stack, op.schema().arguments().size());
}

// The argument of this name, or None.
inline c10::IValue named(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments,
                         std::string_view name) {
  const std::optional<int> position = op.schema().argumentIndexWithName(name);
  return position ? arguments[*position] : c10::IValue();
}

// A copy of `value` with `replace` applied to each defined tensor in it.
inline c10::IValue map_tensors(const c10::IValue& value,
                               const std::function<at::Tensor(const at::Tensor&)>& replace) {
  if (value.isTensor()) return value.toTensor().defined() ? replace(value.toTensor()) : value;
  if (!value.isList()) return value;
  c10::impl::GenericList list(value.toList().elementType());
  for (const c10::IValue& item : value.toListRef()) list.push_back(map_tensors(item, replace));
  return list;
}

// The tensors among an op's results, with lists flattened. Raises on a result of another type.
inline std::vector<at::Tensor> flatten_results(c10::ArrayRef<c10::IValue> results) {
  std::vector<at::Tensor> tensors;
  for (const c10::IValue& result : results) {
    if (result.isTensorList() && results.size() == 1) return result.toTensorVector();
    hlo::require(result.isTensor() || result.isNone(), "it returns more than tensors");
    tensors.push_back(result.isNone() ? at::Tensor() : result.toTensor());
  }
  return tensors;
}

// Calls an op such as "podling::nms".
inline std::vector<at::Tensor> call_own(const char* name, torch::jit::Stack arguments) {
  c10::Dispatcher::singleton().findSchemaOrThrow(name, "").callBoxed(arguments);
  return flatten_results(arguments);
}

// Whether it is an xla tensor, and no subclass or wrapper of functorch's.
inline bool has_ordinary_keys(const at::TensorBase& tensor) {
  using enum c10::DispatchKey;
  static const c10::DispatchKeySet ordinary{XLA, AutogradXLA, ADInplaceOrView, AutocastXLA};
  return ordinary.has_all(tensor.key_set());
}

// For an AutogradXLA kernel that passes a call on to PyTorch's own, which serves all of autograd's
// keys. Under torch.compile `keys` also has those above them, which would lead back.
inline c10::DispatchKeySet to_usual_derivative(c10::DispatchKeySet keys) {
  return (keys & c10::after_autograd_keyset).add(c10::DispatchKey::AutogradOther);
}

}  // namespace podling::aten
