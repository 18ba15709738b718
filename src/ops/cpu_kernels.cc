#include "ops/cpu_kernels.h"

#include <sched.h>

#include "hlo/host_call.h"
#include "ops/call.h"

namespace podling::ops {
namespace {

// In multiplications. Below these, a call costs more than it saves.
constexpr int64_t kSmallestProduct = 1 << 19;
constexpr int64_t kSmallestConvolution = 1 << 21;

bool suit(const Value& a, const Value& b) {
  return may_call_cpu_kernels && a.dtype() == kF32 && b.dtype() == kF32 && a.numel() > 0 &&
         b.numel() > 0;
}

// Then its value is a transpose, which XLA cancels against another.
bool is_column_major(const Value& matrix) {
  const Value given = Builder::current().before_widening(matrix);
  for (const Argument& argument : Call::current().arguments) {
    const auto* tensor = std::get_if<Tensor>(&argument);
    if (tensor != nullptr && (tensor->value.id == matrix.id || tensor->value.id == given.id)) {
      return tensor->strides[0] < tensor->strides[1];
    }
  }
  return false;
}

int64_t cores() {
  cpu_set_t set;
  return sched_getaffinity(0, sizeof set, &set) == 0 ? CPU_COUNT(&set) : 1;
}

}  // namespace

std::optional<Value> product_on_cpu(const Value& a, const Value& b) {
  if (!suit(a, b) || a.rank() != 2 || b.rank() != 2 || a.size(1) != b.size(0) ||
      a.numel() * b.size(1) < kSmallestProduct) {
    return std::nullopt;
  }
  const bool flip_a = is_column_major(a);
  const bool flip_b = is_column_major(b);
  return host_call({kProduct, flip_a ? 1 : 0, flip_b ? 1 : 0},
                   {flip_a ? transpose(a, {1, 0}) : a, flip_b ? transpose(b, {1, 0}) : b},
                   {kF32, {a.size(0), b.size(1)}});
}

std::optional<Value> convolution_on_cpu(CpuKernel kernel, const CpuConvolution& options,
                                        const Value& a, const Value& b, const Ints& shape) {
  // The threads share out the batch.
  if (!suit(a, b) || a.rank() != 4 || 2 * a.size(0) < cores()) return std::nullopt;
  const Ints& weight = kernel == kWeightGradient ? shape : b.shape();
  const Ints& y = kernel == kConvolution ? shape : (kernel == kInputGradient ? a : b).shape();
  if (product(weight) * y[0] * y[2] * y[3] < kSmallestConvolution) return std::nullopt;

  Ints numbers = {kernel, options.groups};
  for (const Ints& pair : {options.stride, options.padding, options.dilation}) {
    numbers = concat(numbers, pair);
  }
  // Channels stay first: the kernels are faster with them last, but XLA's transposes cost more.
  return host_call(numbers, {a, b}, {kF32, shape});
}

}  // namespace podling::ops
