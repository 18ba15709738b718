#include "aten/dispatch/precision.h"

#include <ATen/Context.h>
#include <c10/core/GradMode.h>

#include <algorithm>

#include "aten/control/tracer.h"
#include "aten/tensor/access.h"
#include "aten/tensor/dtype.h"
#include "graph/engine.h"

namespace podling::aten {
namespace {

constexpr auto kOfFirstOperand = std::to_array<std::string_view>(
    {"relu", "gelu", "silu", "mish", "elu", "leaky_relu", "hardtanh", "hardswish", "hardsigmoid",
     "tanh", "sigmoid", "glu", "neg", "native_dropout", "native_batch_norm",
     "_native_batch_norm_legit", "_native_batch_norm_legit_no_training", "max_pool2d_with_indices",
     "avg_pool2d"});
constexpr auto kOfAllOperands = std::to_array<std::string_view>({"add", "mul", "cat"});

}  // namespace

Precisions Precisions::current() {
  using enum at::Float32Precision;
  using enum hlo::Precision;
  // The CPU has but one precision.
  if (graph::target().platform == hlo::Platform::kCpu) return {};
  const at::Context& context = at::globalContext();
  // Only this backend's setting tells "medium" from "high".
  const bool is_medium =
      context.float32Precision(at::Float32Backend::MKLDNN, at::Float32Op::MATMUL) == BF16;
  const auto of = [&](at::Float32Op op) {
    if (context.float32Precision(at::Float32Backend::CUDA, op) != TF32) return kHighest;
    return is_medium ? kDefault : kHigh;
  };
  return {of(at::Float32Op::MATMUL), of(at::Float32Op::CONV)};
}

Narrowing current_narrowing() {
  // A decomposition's products are steps of some other op, which autocast would not narrow.
  if (!uses_bfloat16() || (ScratchTape::innermost() != nullptr && Tracer::active() == nullptr)) {
    return Narrowing::kNone;
  }
  const bool gives_gradients = in_backward_pass() && !c10::GradMode::is_enabled();
  return gives_gradients ? Narrowing::kFactors : Narrowing::kFactorsAndActivations;
}

bool passes_narrow_activations(const Route& route, c10::ArrayRef<hlo::Value> tensors) {
  const auto is_among = [&](const auto& ops) {
    return std::ranges::count(ops, route.base_name()) > 0;
  };
  const auto is_narrow = [](const hlo::Value& x) { return x.dtype() == hlo::kBF16; };
  if (tensors.empty() || route.form == Route::kOut) return false;
  if (is_among(kOfFirstOperand)) return is_narrow(tensors[0]);
  return is_among(kOfAllOperands) && std::ranges::all_of(tensors, is_narrow);
}

}  // namespace podling::aten
