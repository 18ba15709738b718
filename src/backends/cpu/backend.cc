#include "ops/core/backend.h"

#include <sched.h>

#include "backends/cpu/host_calls.h"
#include "backends/cpu/kernels.h"
#include "hlo/ops/call.h"

namespace podling::cpu {
namespace {

using namespace ops;  // NOLINT(google-build-using-namespace)

// In multiplications. Below these, a call costs more than it saves.
constexpr int64_t kSmallestProduct = 1 << 19;
constexpr int64_t kSmallestConvolution = 1 << 21;

void require_host_call(const Value& a, const Value& b, bool is_worth_it) {
  decline_unless(Call::current().target->calls_host && a.dtype() == kF32 && b.dtype() == kF32 &&
                     a.numel() > 0 && b.numel() > 0 && is_worth_it,
                 "XLA's own is as fast");
}

Value host_call(const Ints& numbers, const Value& a, const Value& b, const Ints& shape) {
  return custom_call({.target = std::string(kHostCallTarget), .is_typed = true},
                     {literal(numbers), a, b}, {{kF32, shape}})[0];
}

int64_t cores() {
  cpu_set_t set;
  return sched_getaffinity(0, sizeof set, &set) == 0 ? CPU_COUNT(&set) : 1;
}

class CpuBackend : public Backend {
  // It has no narrow products, and would accumulate some in float16.
  Value product_operand(const Wide& x) const override { return x; }

  Value matrix_product(const Value& a, const Value& b) const override {
    const Ints shape = {a.size(0), b.size(1)};
    // A loss cannot be computed in chunks of a custom call.
    const bool may_be_logits =
        4 * std::max(a.numel(), product(shape)) >= Call::current().target->large_logits_bytes();
    require_host_call(
        a, b,
        a.size(1) == b.size(0) && a.numel() * b.size(1) >= kSmallestProduct && !may_be_logits);
    // Such a value is a transpose, which XLA cancels against another.
    const bool flip_a = is_column_major(a);
    const bool flip_b = is_column_major(b);
    return host_call({kProduct, flip_a ? 1 : 0, flip_b ? 1 : 0}, flip_a ? transpose(a, {1, 0}) : a,
                     flip_b ? transpose(b, {1, 0}) : b, shape);
  }

  Value convolution(const ConvolutionCall& call, const Value& a, const Value& b) const override {
    const auto kernel = static_cast<Kernel>(kConvolution + static_cast<int>(call.part));
    const Ints& weight = kernel == kWeightGradient ? call.result_shape : b.shape();
    const Ints& y =
        kernel == kConvolution ? call.result_shape : (kernel == kInputGradient ? a : b).shape();
    // The threads share out the batch.
    require_host_call(a, b,
                      a.rank() == 4 && 2 * a.size(0) >= cores() &&
                          product(weight) * y[0] * y[2] * y[3] >= kSmallestConvolution);
    Ints numbers = {kernel, call.groups};
    for (const Ints& pair : {call.stride, call.padding, call.dilation})
      numbers = concat(numbers, pair);
    // Channels stay first: the kernels are faster with them last, but XLA's transposes cost more.
    return host_call(numbers, a, b, call.result_shape);
  }
};

[[maybe_unused]] const bool is_registered = Backend::add(Platform::kCpu, new CpuBackend());

}  // namespace
}  // namespace podling::cpu
