// Every choice that is made for the CPU alone: where PyTorch's own kernels beat XLA's, a program
// calls them. aten/cpu_kernels.cc is the other end of these calls.
#pragma once

#include <optional>

#include "hlo/builder.h"

namespace podling::ops {

// Whether the call that this thread is lowering may use them.
inline thread_local bool may_call_cpu_kernels = false;

// The first number of a call. The others, and the operands, are:
enum CpuKernel : uint8_t {
  kProduct,         // whether each is transposed; a and b
  kConvolution,     // a CpuConvolution; x and weight
  kInputGradient,   // the same; dy and weight
  kWeightGradient,  // the same; x and dy
};

struct CpuConvolution {
  hlo::Ints stride, padding, dilation;
  int64_t groups;
};

// Each gives nothing where XLA should do the work.
std::optional<hlo::Value> product_on_cpu(const hlo::Value& a, const hlo::Value& b);
std::optional<hlo::Value> convolution_on_cpu(CpuKernel kernel, const CpuConvolution& options,
                                             const hlo::Value& a, const hlo::Value& b,
                                             const hlo::Ints& shape);

}  // namespace podling::ops
