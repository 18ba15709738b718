// torch.autocast("xla"), with PyTorch's lists of ops for its accelerators and the CPU.
#include <ATen/autocast_mode.h>
#include <torch/library.h>

#include <set>

#include "aten/dispatch/dispatcher.h"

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
    if (policy == kWidest) dtype = widest_dtype(arguments_of(op, stack));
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

// They work in float32, and a result has the dtype of their input.
void torchvision_op(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::ScalarType dtype = arguments_of(op, *stack)[0].toTensor().scalar_type();
  run_with(kFloat32, op, *stack);
  c10::IValue& first = (*stack)[stack->size() - op.schema().returns().size()];
  if (first.toTensor().is_floating_point()) first = first.toTensor().to(dtype);
}

template <Policy kPolicy>
void kernel(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  run_with(kPolicy, op, *stack);
}

// What the CPU widens and CUDA does not. No header has the CPU's lists, and the dispatcher tells
// only which ops are on them, so this takes all that have no rule yet, but for the exceptions.
void widen_as_cpu(torch::Library& library) {
  const std::set<std::string> exceptions = {
      // The CPU narrows these.
      "aten::_addmm_activation", "aten::_native_multi_head_attention", "aten::conv1d",
      "aten::conv2d", "aten::conv3d", "aten::mkldnn_rnn_layer",
      // It promotes these.
      "aten::cat", "aten::index_copy", "aten::stack",
      // One is widened in its parts, and the other is the CPU's own.
      "aten::cross_entropy_loss", "aten::_grid_sampler_2d_cpu_fallback"};
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& op :
       dispatcher.getRegistrationsForDispatchKey(c10::DispatchKey::AutocastCPU)) {
    if (op.getNamespace() == "aten" && !exceptions.contains(op.name) &&
        !dispatcher.findOp(op)->hasKernelForDispatchKey(c10::DispatchKey::AutocastXLA)) {
      impl_boxed<kernel<kFloat32>>(library, {c10::toString(op).c_str()});
    }
  }
}

TORCH_LIBRARY_IMPL(_, AutocastXLA, library) {
  library.fallback(torch::CppFunction::makeFallthrough());
}

TORCH_LIBRARY_IMPL(aten, AutocastXLA, library) {
#define PODLING_NAME(op, ...) #op __VA_OPT__("." #__VA_ARGS__),
  impl_boxed<kernel<kLowerPrecision>>(library, {AT_FORALL_LOWER_PRECISION_FP(PODLING_NAME)});
  impl_boxed<kernel<kFloat32>>(library, {AT_FORALL_FP32(PODLING_NAME)});
  impl_boxed<kernel<kFloat32Result>>(library, {AT_FORALL_FP32_SET_OPT_DTYPE(PODLING_NAME)});
  impl_boxed<kernel<kWidest>>(library, {AT_FORALL_PROMOTE(PODLING_NAME)});
#undef PODLING_NAME
  impl_boxed<kernel<kFloat32>>(library, {"norm.Scalar", "norm.ScalarOpt_dim"});
  impl_boxed<kernel<kWidest>>(library, {"index_copy"});
  impl_boxed<grouped_product>(library, {"_grouped_mm"});
  widen_as_cpu(library);
}

TORCH_LIBRARY_IMPL(torchvision, AutocastXLA, library) {
  impl_boxed<torchvision_op>(
      library, {"deform_conv2d", "nms", "ps_roi_align", "ps_roi_pool", "roi_align", "roi_pool"});
}

}  // namespace
}  // namespace podling::aten
