// Ops that make a tensor's elements from numbers.
#include "ops/lowering.h"

namespace podling::ops {
namespace {

constexpr Traits kFill{.without_meta = true, .allows_overlap = true};

LOWER("fill_.Scalar", kFill)(Value x, Scalar value) {
  return broadcast(value.as(x.dtype()), x.shape());
};

LOWER("fill_.Tensor", kFill)(Value x, Value value) {
  require(value.rank() == 0, "the value must be 0-d");
  return broadcast(convert(value, x.dtype()), x.shape());
};

LOWER("zero_", kFill)(Value x) { return full_like(x, 0); };

}  // namespace
}  // namespace podling::ops
