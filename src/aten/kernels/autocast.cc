// torch.autocast("xla"), with the lists of ops that PyTorch keeps for its accelerators.
#include <ATen/autocast_mode.h>
#include <torch/library.h>

#include "aten/dispatch/inference.h"

namespace podling::aten {
namespace {

enum Policy : uint8_t { kLowerPrecision, kFloat32, kFloat32Result, kWidest };

c10::ScalarType widest_dtype(c10::ArrayRef<c10::IValue> arguments) {
  c10::ScalarType dtype = at::autocast::get_autocast_dtype(c10::kXLA);
  for (const c10::IValue& argument : arguments) {
    map_tensors(argument, [&](const at::Tensor& tensor) {
      dtype = at::autocast::prioritize(dtype, tensor, c10::kXLA);
      return tensor;
    });
  }
  return dtype;
}

void run_with(Policy policy, const c10::OperatorHandle& op, torch::jit::Stack& stack) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::DispatchKey::AutocastXLA);
  const auto arguments = std::span(stack).last(op.schema().arguments().size());
  if (policy == kFloat32Result) {
    c10::IValue& dtype = arguments[op.schema().argumentIndexWithName("dtype").value_or(0)];
    if (dtype.isNone() && at::autocast::is_eligible(arguments[0].toTensor(), c10::kXLA)) {
      dtype = c10::kFloat;
    }
  } else {
    c10::ScalarType dtype = c10::kFloat;
    if (policy == kLowerPrecision) dtype = at::autocast::get_autocast_dtype(c10::kXLA);
    if (policy == kWidest) dtype = widest_dtype(torch::jit::last(stack, arguments.size()));
    for (c10::IValue& argument : arguments) {
      argument = map_tensors(argument, [&](const at::Tensor& tensor) {
        return at::autocast::cached_cast(dtype, tensor, c10::kXLA);
      });
    }
  }
  op.callBoxed(stack);
}

// PyTorch has no rule for it yet, so the experts of a mixture would multiply in float32.
void grouped_product(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  if (stack->back().isNone()) return run_with(kLowerPrecision, op, *stack);
  // The caller has named the result's dtype, which must be the operands'.
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::DispatchKey::AutocastXLA);
  op.callBoxed(stack);
}

template <Policy kPolicy>
void kernel(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  run_with(kPolicy, op, *stack);
}

template <Policy kPolicy>
void cast_for(torch::Library& library, std::initializer_list<const char*> names) {
  for (const char* name : names) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<kernel<kPolicy>>());
  }
}

TORCH_LIBRARY_IMPL(_, AutocastXLA, library) {
  library.fallback(torch::CppFunction::makeFallthrough());
}

TORCH_LIBRARY_IMPL(aten, AutocastXLA, library) {
#define PODLING_NAME(op, ...) #op __VA_OPT__("." #__VA_ARGS__),
  cast_for<kLowerPrecision>(library, {AT_FORALL_LOWER_PRECISION_FP(PODLING_NAME)});
  cast_for<kFloat32>(library, {AT_FORALL_FP32(PODLING_NAME) "binary_cross_entropy"});
  cast_for<kFloat32Result>(library, {AT_FORALL_FP32_SET_OPT_DTYPE(PODLING_NAME)});
  cast_for<kWidest>(library, {AT_FORALL_PROMOTE(PODLING_NAME)});
#undef PODLING_NAME
  library.impl("_grouped_mm", torch::CppFunction::makeFromBoxedFunction<grouped_product>());
}

}  // namespace
}  // namespace podling::aten
