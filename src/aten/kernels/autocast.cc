// torch.autocast("xla"), with PyTorch's lists of ops for its accelerators and the CPU.
#include <ATen/autocast_mode.h>
#include <torch/library.h>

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

// What the CPU widens and CUDA does not. cross_entropy_loss is widened in its parts.
constexpr std::array kFloat32OnCpu =
    std::to_array<const char*>({"_lu_with_info",
                                "adaptive_avg_pool3d",
                                "adaptive_max_pool3d",
                                "avg_pool3d",
                                "cholesky_inverse",
                                "cholesky_solve",
                                "ctc_loss.IntList",
                                "ctc_loss.Tensor",
                                "fake_quantize_per_tensor_affine",
                                "fft_fft",
                                "fft_fft2",
                                "fft_fftn",
                                "fft_hfft",
                                "fft_ifft",
                                "fft_ifft2",
                                "fft_ifftn",
                                "fft_ihfft",
                                "fft_irfft",
                                "fft_irfft2",
                                "fft_irfftn",
                                "fft_rfft",
                                "fft_rfft2",
                                "fft_rfftn",
                                "fractional_max_pool2d",
                                "fractional_max_pool3d",
                                "geqrf",
                                "grid_sampler_2d",
                                "grid_sampler_3d",
                                "inverse",
                                "linalg_cholesky",
                                "linalg_cholesky_ex",
                                "linalg_cond",
                                "linalg_cond.p_str",
                                "linalg_eig",
                                "linalg_eigh",
                                "linalg_eigvals",
                                "linalg_eigvalsh",
                                "linalg_householder_product",
                                "linalg_inv",
                                "linalg_inv_ex",
                                "linalg_lstsq",
                                "linalg_matrix_rank",
                                "linalg_matrix_rank.atol_rtol_float",
                                "linalg_matrix_rank.atol_rtol_tensor",
                                "linalg_matrix_rank.tol_tensor",
                                "linalg_qr",
                                "linalg_solve",
                                "linalg_svd",
                                "linalg_svdvals",
                                "linalg_tensorinv",
                                "linalg_tensorsolve",
                                "lu_solve",
                                "max_pool3d",
                                "max_unpool2d",
                                "max_unpool3d",
                                "multilabel_margin_loss_forward",
                                "nanquantile",
                                "nanquantile.scalar",
                                "orgqr",
                                "ormqr",
                                "pinverse",
                                "polar",
                                "quantile",
                                "quantile.scalar",
                                "reflection_pad1d",
                                "reflection_pad2d",
                                "replication_pad1d",
                                "replication_pad2d",
                                "replication_pad3d",
                                "stft",
                                "stft.center",
                                "svd",
                                "trace",
                                "triangular_solve",
                                "view_as_complex"});

TORCH_LIBRARY_IMPL(_, AutocastXLA, library) {
  library.fallback(torch::CppFunction::makeFallthrough());
}

TORCH_LIBRARY_IMPL(aten, AutocastXLA, library) {
#define PODLING_NAME(op, ...) #op __VA_OPT__("." #__VA_ARGS__),
  impl_boxed<kernel<kLowerPrecision>>(library, {AT_FORALL_LOWER_PRECISION_FP(PODLING_NAME)});
  impl_boxed<kernel<kFloat32>>(library, {AT_FORALL_FP32(PODLING_NAME) "binary_cross_entropy"});
  impl_boxed<kernel<kFloat32Result>>(library, {AT_FORALL_FP32_SET_OPT_DTYPE(PODLING_NAME)});
  impl_boxed<kernel<kWidest>>(library, {AT_FORALL_PROMOTE(PODLING_NAME)});
#undef PODLING_NAME
  impl_boxed<kernel<kFloat32>>(library, kFloat32OnCpu);
  impl_boxed<kernel<kFloat32>>(library, {"norm.Scalar", "norm.ScalarOpt_dim"});
  impl_boxed<kernel<kWidest>>(library, {"index_copy"});
  impl_boxed<grouped_product>(library, {"_grouped_mm"});
}

TORCH_LIBRARY_IMPL(torchvision, AutocastXLA, library) {
  impl_boxed<torchvision_op>(
      library, {"deform_conv2d", "nms", "ps_roi_align", "ps_roi_pool", "roi_align", "roi_pool"});
}

}  // namespace
}  // namespace podling::aten
