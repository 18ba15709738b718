// A range's ends decide its length, which is worked out here so that they need not be part of the
// signature: position ids then move through a decoding loop without a new program.
#include <ATen/Dispatch.h>
#include <ATen/native/RangeUtils.h>
#include <ATen/native/Resize.h>
#include <torch/library.h>

#include "aten/dispatch/dispatcher.h"
#include "aten/dispatch/record.h"

namespace podling::aten {
namespace {

using Length = int64_t (*)(const c10::Scalar&, const c10::Scalar&, const c10::Scalar&,
                           c10::ScalarType);

int64_t arange_length(const c10::Scalar& start, const c10::Scalar& end, const c10::Scalar& step,
                      c10::ScalarType dtype) {
  return AT_DISPATCH_ALL_TYPES_AND_COMPLEX_AND2(c10::kHalf, c10::kBFloat16, dtype, "arange", [&] {
    return at::native::compute_arange_size<scalar_t>(start, end, step);
  });
}

// The end is included.
int64_t range_length(const c10::Scalar& start, const c10::Scalar& end, const c10::Scalar& step,
                     c10::ScalarType dtype) {
  TORCH_CHECK_NOT_IMPLEMENTED(dtype != c10::kBool && !c10::isComplexType(dtype),
                              "\"range\" not implemented for '", dtype, "'");
  at::native::arange_check_bounds(start, end, step);
  if (c10::isFloatingType(dtype)) {
    return static_cast<int64_t>((end.toDouble() - start.toDouble()) / step.toDouble() + 1);
  }
  TORCH_CHECK(step.toLong() != 0, "step must be nonzero");
  return (end.toLong() - start.toLong()) / step.toLong() + 1;
}

template <Length length_of>
void record_range(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto arguments = torch::jit::last(*stack, 4);
  const at::Tensor& out = arguments[3].toTensor();
  const int64_t length = length_of(arguments[0].toScalar(), arguments[1].toScalar(),
                                   arguments[2].toScalar(), out.scalar_type());
  if (out.numel() != length) at::native::resize_output(out, {length});
  record(op, stack);
}

TORCH_LIBRARY_IMPL(aten, XLA, library) {
  impl_boxed<record_range<arange_length>>(library, {"arange.start_out"});
  impl_boxed<record_range<range_length>>(library, {"range.out"});
}

}  // namespace
}  // namespace podling::aten
