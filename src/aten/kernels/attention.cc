// Chooses the op behind attention: that of ops/nn/fused_attention.cc if it is long or the platform
// has a kernel, else the CPU's fused form wherever the CPU takes it. PyTorch offers other devices
// only the composite, whose result has other strides, so that a `view` which works on the CPU would
// fail.
#include <ATen/Context.h>
#include <ATen/SDPBackend.h>
#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/_fused_sdp_choice_cpu_dispatch.h>
#include <ATen/ops/_scaled_dot_product_efficient_attention.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/scaled_dot_product_attention_native.h>
#include <ATen/ops/zeros_like.h>
#include <torch/library.h>

#include <cmath>
#include <limits>

#include "aten/tensor/dtype.h"
#include "graph/cache.h"
#include "graph/engine.h"
#include "ops/core/backend.h"
#include "ops/nn/attention_in_blocks.h"

namespace podling::aten {
namespace {

using Mask = std::optional<at::Tensor>;

bool suits(const Mask& mask, const at::Tensor& query, bool is_causal) {
  return !mask || (!is_causal && (mask->dtype() == c10::kBool || mask->dtype() == c10::kFloat ||
                                  mask->dtype() == query.dtype()));
}

// Otherwise the composite broadcasts the operands, or says what is wrong with them.
bool are_plain(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
               const Mask& mask, bool is_causal) {
  const bool alike = query.dim() == 4 && key.dim() == 4 && key.sym_sizes() == value.sym_sizes() &&
                     query.dtype() == key.dtype() && query.dtype() == value.dtype();
  if (!alike || query.sym_numel() == 0 || key.sym_numel() == 0) return false;
  return query.sym_size(1) % key.sym_size(1) == 0 && suits(mask, query, is_causal);
}

bool has_kernel() { return ops::Backend::of(graph::target()).attention_kernel() != nullptr; }

// Whether they are worth ops/nn/fused_attention.cc, and it can take them as they are.
bool suit_fused(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                const Mask& mask, bool enable_gqa) {
  const int64_t rank = query.dim();
  if (rank < 2 || rank > 4 || key.dim() != rank || value.dim() != rank) return false;
  const c10::SymInt rows = query.sym_size(-2);
  const c10::SymInt keys = key.sym_size(-2);
  if (!has_kernel() && !ops::is_long_attention(rows, keys)) return false;

  const bool alike = query.is_floating_point() && query.dtype() == key.dtype() &&
                     query.dtype() == value.dtype() && query.sym_size(-1) == key.sym_size(-1) &&
                     key.sym_sizes().slice(0, rank - 1) == value.sym_sizes().slice(0, rank - 1);
  if (!alike || query.sym_numel() == 0 || key.sym_numel() == 0 || value.sym_numel() == 0) {
    return false;
  }
  if (rank == 4 && query.sym_size(0) != key.sym_size(0)) return false;
  if (rank > 2 && query.sym_size(-3) != key.sym_size(-3) && key.sym_size(-3) != 1 &&
      !(enable_gqa && query.sym_size(-3) % key.sym_size(-3) == 0)) {
    return false;
  }
  if (!mask) return true;
  if (mask->dim() < 2 || mask->dim() > rank) return false;
  for (int64_t dim = -mask->dim(); dim < 0; ++dim) {
    const c10::SymInt size = mask->sym_size(dim);
    if (size != 1 && size != (dim == -1 ? keys : query.sym_size(dim))) return false;
  }
  return true;
}

// A loop takes its operands whole, so an expanded mask would be written out.
Mask unexpanded(Mask mask) {
  if (!mask || mask->requires_grad()) return mask;
  for (int64_t dim = 0; dim < mask->dim(); ++dim) {
    if (mask->sym_stride(dim) == 0) mask = mask->narrow(dim, 0, 1);
  }
  return mask;
}

at::Tensor efficient(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                     const Mask& mask, double dropout, bool is_causal,
                     std::optional<double> scale) {
  if (query.dim() < 4) {
    return efficient(query.unsqueeze(0), key.unsqueeze(0), value.unsqueeze(0), mask, dropout,
                     is_causal, scale)
        .squeeze(0);
  }
  return std::get<0>(at::_scaled_dot_product_efficient_attention(
      query, key, value, unexpanded(mask), /*compute_log_sumexp=*/has_kernel(), dropout, is_causal,
      scale));
}

Mask additive(const Mask& mask, const at::Tensor& query) {
  if (!mask || mask->dtype() != c10::kBool) return mask;
  return at::zeros_like(*mask, query.dtype())
      .masked_fill_(mask->logical_not(), -std::numeric_limits<double>::infinity());
}

double usual_scale(const at::Tensor& query) {
  return 1 / std::sqrt(static_cast<double>(query.size(-1)));
}

// A kernel holds its scale as a constant. So does a program, for the usual one and for the first
// other that such queries come with. Any further scale is on a schedule, and goes into the queries.
bool is_constant(double scale, const at::Tensor& query) {
  if (at::isTensorSubclassLike(query) || !query.is_floating_point() || query.dim() < 2 ||
      query.numel() == 0 || scale == 1 ||
      static_cast<float>(scale) == static_cast<float>(usual_scale(query))) {
    return true;
  }
  using First = std::shared_ptr<const double>;
  constexpr size_t kMostShapes = 1024;
  static auto& firsts = graph::immortal<graph::Cache<hlo::Ints, First>>(kMostShapes);
  hlo::Ints key = query.sizes().vec();
  key.push_back(static_cast<int64_t>(query.scalar_type()));
  return *firsts.find_or_make(key, [&] { return std::make_shared<const double>(scale); }) == scale;
}

at::Tensor attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                     const Mask& mask, double dropout, bool is_causal, std::optional<double> scale,
                     bool enable_gqa) {
  if (scale && !is_constant(*scale, query)) {
    return attention(query.mul(*scale / usual_scale(query)), key, value, mask, dropout, is_causal,
                     std::nullopt, enable_gqa);
  }
  const auto is_float = [](const at::Tensor& x) { return x.scalar_type() == c10::kFloat; };
  if (uses_bfloat16() && is_float(query) && is_float(key) && is_float(value)) {
    return attention(query.to(c10::kBFloat16), key.to(c10::kBFloat16), value.to(c10::kBFloat16),
                     mask, dropout, is_causal, scale, enable_gqa)
        .to(c10::kFloat);
  }
  const at::Context& context = at::globalContext();
  const bool is_efficient =
      (context.userEnabledFlashSDP() || context.userEnabledMemEfficientSDP()) && dropout >= 0 &&
      dropout <= 1 && suits(mask, query, is_causal) &&
      suit_fused(query, key, value, mask, enable_gqa);
  // The CPU's choice reads no data, and follows torch.nn.attention.sdpa_kernel. Without the
  // composite to fall back on it raises, even for what our own form can do.
  const bool fused =
      are_plain(query, key, value, mask, is_causal) &&
      ((is_efficient && !context.userEnabledMathSDP()) ||
       at::cpu::_fused_sdp_choice(query, key, value, mask, dropout, is_causal, scale, enable_gqa) ==
           static_cast<int64_t>(at::SDPBackend::flash_attention));
  if (is_efficient) {
    const at::Tensor output = efficient(query, key, value, mask, dropout, is_causal, scale);
    if (!fused) return output.contiguous();
    return output.sym_strides() == query.sym_strides() ? output
                                                       : at::empty_like(query).copy_(output);
  }
  if (fused) {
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
