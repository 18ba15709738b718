// Comparisons, logic, and choosing between values.
#include "ops/core/lowering.h"

namespace podling::ops {
namespace {

Value truth(const Mask& x) { return convert(x, kBool); }

// A number that must fit the result's dtype, in the dtype of `like`.
Value bound(const Scalar& number, const Value& like) {
  return convert(number.as(result_dtype()), like.dtype());
}

POINTWISE("eq.Tensor eq.Scalar")(Value a, Value b) { return a == b; };
POINTWISE("ne.Tensor ne.Scalar")(Value a, Value b) { return a != b; };
POINTWISE("lt.Tensor lt.Scalar")(Value a, Value b) { return a < b; };
POINTWISE("le.Tensor le.Scalar")(Value a, Value b) { return a <= b; };
POINTWISE("gt.Tensor gt.Scalar")(Value a, Value b) { return a > b; };
POINTWISE("ge.Tensor ge.Scalar")(Value a, Value b) { return a >= b; };
POINTWISE("isnan")(Value x) { return is_nan(x); };

POINTWISE("logical_not")(Mask x) { return ~truth(x); };
POINTWISE("logical_and")(Mask a, Mask b) { return truth(a) & truth(b); };
POINTWISE("logical_or")(Mask a, Mask b) { return truth(a) | truth(b); };
POINTWISE("logical_xor")(Mask a, Mask b) { return truth(a) ^ truth(b); };

POINTWISE("bitwise_not")(Value x) { return ~x; };
POINTWISE("bitwise_and.Tensor bitwise_and.Scalar")(Value a, Value b) { return a & b; };
POINTWISE("bitwise_or.Tensor bitwise_or.Scalar")(Value a, Value b) { return a | b; };
POINTWISE("bitwise_xor.Tensor bitwise_xor.Scalar")(Value a, Value b) { return a ^ b; };

POINTWISE("bitwise_left_shift.Tensor __lshift__.Tensor __lshift__.Scalar")(Value a, Value b) {
  return a << b;
};

POINTWISE("bitwise_right_shift.Tensor __rshift__.Tensor __rshift__.Scalar")(Value a, Value b) {
  return a >> b;
};

POINTWISE("fmax")(Value a, Value b) { return select((a >= b) | is_nan(b), a, b); };
POINTWISE("fmin")(Value a, Value b) { return select((a <= b) | is_nan(b), a, b); };

POINTWISE("heaviside")(Value x, Value at_zero) {
  return select(x == 0, at_zero, convert(x > 0, x.dtype()));
};

POINTWISE("maximum clamp_min.Tensor")(Value a, Value b) { return maximum(a, b); };
POINTWISE("minimum clamp_max.Tensor")(Value a, Value b) { return minimum(a, b); };
POINTWISE("clamp_min")(Value x, Scalar low) { return maximum(x, bound(low, x)); };
POINTWISE("clamp_max")(Value x, Scalar high) { return minimum(x, bound(high, x)); };

POINTWISE("clamp")(Value x, std::optional<Scalar> low, std::optional<Scalar> high) {
  if (low) x = maximum(x, bound(*low, x));
  return high ? minimum(x, bound(*high, x)) : x;
};

POINTWISE("clamp.Tensor")(Value x, std::optional<Value> low, std::optional<Value> high) {
  if (low) x = maximum(x, *low);
  return high ? minimum(x, *high) : x;
};

POINTWISE("where.self")(Mask condition, Value a, Value b) {
  return select(truth(condition), a, b);
};

POINTWISE("masked_fill.Scalar masked_fill.Tensor")(Value x, Mask mask, Scalar value) {
  return select(mask, bound(value, x), x);
};

}  // namespace
}  // namespace podling::ops
