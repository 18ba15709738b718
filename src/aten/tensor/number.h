// Between PyTorch's numbers and a program's.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/Scalar.h>

#include "graph/recording/value.h"

namespace podling::aten {

// The value of a 0-d CPU tensor, without a trip through the dispatcher.
c10::Scalar host_number(const at::Tensor& tensor);
// A bool, int64 or uint64, as two's complement.
int64_t integer_bits(const c10::Scalar& number);
// If `checked`, raises as PyTorch does when the number overflows `dtype`.
graph::Scalar to_scalar(const c10::Scalar& number, hlo::DType dtype, bool checked);

}  // namespace podling::aten
