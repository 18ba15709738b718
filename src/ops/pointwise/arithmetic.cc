// Binary and ternary arithmetic, which optimizers are made of.
#include <cmath>

#include "ops/core/lowering.h"

namespace podling::ops {
namespace {

Value scaled(const Value& x, const Scalar& factor) {
  return factor.is(1) ? x : factor.as(x.dtype()) * x;
}

void check_divisor(const Value& b) {
  if (is_integer(b.dtype())) assert_all(b != 0, {DeviceAssert::kRuntimeError, "ZeroDivisionError"});
}

// Whether a truncated remainder must move by one divisor to take the divisor's sign.
Value crosses_zero(const Value& remainder, const Value& b) {
  return (remainder != 0) & ((remainder < 0) != (b < 0));
}

Value truncate(const Value& x) { return select(x < 0, ceil(x), floor(x)); }

Value floor_divide(const Value& a, const Value& b) {
  check_divisor(b);
  const Value remainder = a % b;
  const Value step = convert(crosses_zero(remainder, b), a.dtype());
  if (is_integer(a.dtype())) return a / b - step;
  // floor(a / b) would be one too large where the division rounds up to an integer.
  const Value quotient = (a - remainder) / b - step;
  const Value rounded =
      select(quotient - floor(quotient) > 0.5, floor(quotient) + 1, floor(quotient));
  return select(b == 0, a / b, select(quotient == 0, a / b * 0, rounded));
}

POINTWISE("add.Tensor add.Scalar")(Value a, Value b, Scalar alpha) { return a + scaled(b, alpha); };
POINTWISE("sub.Tensor sub.Scalar")(Value a, Value b, Scalar alpha) { return a - scaled(b, alpha); };
POINTWISE("rsub.Tensor rsub.Scalar")(Value a, Value b, Scalar alpha) {
  return b - scaled(a, alpha);
};
POINTWISE("mul.Tensor mul.Scalar")(Value a, Value b) { return a * b; };
POINTWISE("div.Tensor div.Scalar")(Value a, Value b) { return a / b; };
POINTWISE("floor_divide floor_divide.Scalar")(Value a, Value b) { return floor_divide(a, b); };

POINTWISE("div.Tensor_mode div.Scalar_mode")(Value a, Value b, std::optional<std::string> mode) {
  if (mode == "floor") return floor_divide(a, b);
  check_divisor(b);
  return mode && is_float(a.dtype()) ? truncate(a / b) : a / b;
};

POINTWISE("fmod.Tensor fmod.Scalar")(Value a, Value b) {
  check_divisor(b);
  return a % b;
};

POINTWISE("remainder.Tensor remainder.Scalar remainder.Scalar_Tensor")(Value a, Value b) {
  check_divisor(b);
  const Value remainder = a % b;
  return select(crosses_zero(remainder, b), remainder + b, remainder);
};

POINTWISE("addcmul")(Value x, Value a, Value b, Scalar value) { return x + scaled(a, value) * b; };
POINTWISE("addcdiv")(Value x, Value a, Value b, Scalar value) { return x + scaled(a, value) / b; };

POINTWISE("lerp.Tensor lerp.Scalar")(Value start, Value end, Value weight) {
  // Measuring from the nearer end makes a weight of 1 give exactly `end`.
  const Value near_start = abs(weight) < 0.5;
  return select(near_start, start, end) + select(near_start, weight, weight - 1) * (end - start);
};

// Squaring by bits. XLA's own integer power looks at the lowest six only.
Value integer_power(Value base, const Value& exponent) {
  const Value odd = (exponent & 1) == 1;
  Value inverse = convert(base == 1, base.dtype());
  if (!is_unsigned(base.dtype())) inverse = select(base == -1, select(odd, base, 1), inverse);
  const Ints shape = broadcast_shapes(base.shape(), exponent.shape());
  const Values state = while_loop(
      {full(shape, 1, base.dtype()), broadcast(base, shape), maximum(exponent, 0)},
      [](const Values& s) { return max(s[2] > 0, all_dims(s[2])); },
      [](const Values& s) {
        return Values{select((s[2] & 1) == 1, s[0] * s[1], s[0]), s[1] * s[1], s[2] >> 1};
      });
  return select(exponent < 0, inverse, state[0]);
}

Value power(const Value& base, const Value& exponent) {
  return is_integer(base.dtype()) ? integer_power(base, exponent) : pow(base, exponent);
}

POINTWISE("pow.Tensor_Tensor pow.Scalar")(Value base, Value exponent) {
  return power(base, exponent);
};

// Negative integers are refused for integer tensors, which only a signature can tell.
bool is_special_exponent(double exponent) {
  return exponent == 0.5 || exponent == -0.5 || (exponent <= 3 && exponent == std::trunc(exponent));
}

POINTWISE("pow.Tensor_Scalar", {.constant_if = is_special_exponent})(Value x, Scalar exponent) {
  if (exponent.is(0)) return full_like(x, 1);
  if (exponent.is(1)) return x;
  if (exponent.is(2)) return x * x;
  if (exponent.is(3)) return x * x * x;
  if (exponent.is(0.5)) return sqrt(x);
  if (exponent.is(-0.5)) return rsqrt(x);
  if (exponent.is(-1)) return 1 / x;
  if (exponent.is(-2)) return 1 / (x * x);
  return power(x, exponent.as(x.dtype()));
};

POINTWISE("neg")(Value x) { return -x; };
POINTWISE("abs")(Value x) { return abs(x); };
POINTWISE("reciprocal")(Value x) { return 1 / x; };

POINTWISE("floor")(Value x) { return is_float(x.dtype()) ? floor(x) : x; };
POINTWISE("ceil")(Value x) { return is_float(x.dtype()) ? ceil(x) : x; };
POINTWISE("trunc")(Value x) { return is_float(x.dtype()) ? truncate(x) : x; };
POINTWISE("round")(Value x) { return is_float(x.dtype()) ? round_even(x) : x; };
POINTWISE("frac")(Value x) { return x - truncate(x); };

Value greatest_common_divisor(const Value& a, const Value& b) {
  const Ints shape = broadcast_shapes(a.shape(), b.shape());
  return while_loop(
      {broadcast(abs(a), shape), broadcast(abs(b), shape)},
      [](const Values& s) { return max(s[1] != 0, all_dims(s[1])); },
      [](const Values& s) {
        return Values{select(s[1] == 0, s[0], s[1]), select(s[1] == 0, 0, s[0] % s[1])};
      })[0];
}

POINTWISE("gcd")(Value a, Value b) { return greatest_common_divisor(a, b); };

POINTWISE("lcm")(Value a, Value b) {
  const Value divisor = greatest_common_divisor(a, b);
  return select(divisor == 0, 0, abs(a / divisor * b));
};

}  // namespace
}  // namespace podling::ops
