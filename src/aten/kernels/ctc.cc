// PyTorch's ctc_loss reads the lengths, which would end the program and be part of the next.
#include <ATen/core/Reduction.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/_ctc_loss.h>
#include <ATen/ops/ctc_loss_native.h>
#include <ATen/ops/tensor.h>
#include <torch/library.h>

namespace podling::aten {
namespace {

at::Tensor with_tensors(const at::Tensor& log_probs, const at::Tensor& targets,
                        const at::Tensor& input_lengths, const at::Tensor& target_lengths,
                        int64_t blank, int64_t reduction, bool zero_infinity) {
  const auto is_lengths = [](const at::Tensor& it) {
    return c10::isIntegralType(it.scalar_type(), /*includeBool=*/false);
  };
  if (!log_probs.is_xla() || !is_lengths(input_lengths) || !is_lengths(target_lengths)) {
    return at::native::ctc_loss(log_probs, targets, input_lengths, target_lengths, blank, reduction,
                                zero_infinity);
  }
  const bool is_batched = log_probs.dim() != 2;
  const c10::Device device = log_probs.device();
  const at::Tensor counts = target_lengths.to(device).flatten();
  at::Tensor losses =
      std::get<0>(at::_ctc_loss(is_batched ? log_probs : log_probs.unsqueeze(1), targets.to(device),
                                input_lengths.to(device).flatten(), counts, blank, zero_infinity));
  if (zero_infinity) losses = losses.masked_fill(losses.isposinf(), 0);
  if (reduction == at::Reduction::Mean) return losses.div(counts.clamp_min(1)).mean();
  if (reduction == at::Reduction::Sum) return losses.sum();
  return is_batched ? losses : losses.squeeze(0);
}

at::Tensor with_lists(const at::Tensor& log_probs, const at::Tensor& targets,
                      c10::IntArrayRef input_lengths, c10::IntArrayRef target_lengths,
                      int64_t blank, int64_t reduction, bool zero_infinity) {
  return with_tensors(log_probs, targets, at::tensor(input_lengths), at::tensor(target_lengths),
                      blank, reduction, zero_infinity);
}

void implement(torch::Library& library) {
  library.impl("ctc_loss.Tensor", TORCH_FN(with_tensors));
  library.impl("ctc_loss.IntList", TORCH_FN(with_lists));
}

// Above autograd, which differentiates the ops that they call; and below, for inference mode.
TORCH_LIBRARY_IMPL(aten, AutogradXLA, library) { implement(library); }
TORCH_LIBRARY_IMPL(aten, XLA, library) { implement(library); }

}  // namespace
}  // namespace podling::aten
