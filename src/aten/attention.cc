// Takes the fused form of attention wherever the CPU does. PyTorch offers other devices only the
// composite, whose result has other strides, so that a `view` which works on the CPU would fail.
#include <ATen/SDPBackend.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/_fused_sdp_choice_cpu_dispatch.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu.h>
#include <ATen/ops/scaled_dot_product_attention_native.h>
#include <ATen/ops/zeros_like.h>
#include <torch/library.h>

#include <limits>

namespace podling::aten {
namespace {

using Mask = std::optional<at::Tensor>;

// Otherwise the composite broadcasts the operands, or says what is wrong with them.
bool are_plain(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
               const Mask& mask, bool is_causal) {
  const bool alike = query.dim() == 4 && key.dim() == 4 && key.sym_sizes() == value.sym_sizes() &&
                     query.dtype() == key.dtype() && query.dtype() == value.dtype();
  if (!alike || query.sym_numel() == 0 || key.sym_numel() == 0) return false;
  if (query.sym_size(1) % key.sym_size(1) != 0) return false;
  return !mask || (!is_causal && (mask->dtype() == c10::kBool || mask->dtype() == c10::kFloat ||
                                  mask->dtype() == query.dtype()));
}

Mask additive(const Mask& mask, const at::Tensor& query) {
  if (!mask || mask->dtype() != c10::kBool) return mask;
  return at::zeros_like(*mask, query.dtype())
      .masked_fill_(mask->logical_not(), -std::numeric_limits<double>::infinity());
}

at::Tensor attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                     const Mask& mask, double dropout, bool is_causal, std::optional<double> scale,
                     bool enable_gqa) {
  // The CPU's choice reads no data, and follows torch.nn.attention.sdpa_kernel.
  if (are_plain(query, key, value, mask, is_causal) &&
      at::cpu::_fused_sdp_choice(query, key, value, mask, dropout, is_causal, scale, enable_gqa) ==
          static_cast<int64_t>(at::SDPBackend::flash_attention)) {
    return std::get<0>(at::_scaled_dot_product_flash_attention_for_cpu(
        query, key, value, dropout, is_causal, additive(mask, query), scale));
  }
  return at::native::scaled_dot_product_attention(query, key, value, mask, dropout, is_causal,
                                                  scale, enable_gqa);
}

// Above autograd, which differentiates the ops that it calls; and below, for inference mode.
TORCH_LIBRARY_IMPL(aten, AutogradXLA, library) {
  library.impl("scaled_dot_product_attention", TORCH_FN(attention));
}

TORCH_LIBRARY_IMPL(aten, XLA, library) {
  library.impl("scaled_dot_product_attention", TORCH_FN(attention));
}

}  // namespace
}  // namespace podling::aten
