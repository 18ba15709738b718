// Elementary functions.
#include <cmath>
#include <numbers>

#include "ops/core/lowering.h"
#include "ops/pointwise/floating.h"

namespace podling::ops {
namespace {

POINTWISE("exp")(Value x) { return exp(x); };
POINTWISE("expm1")(Value x) { return expm1(x); };
POINTWISE("exp2")(Value x) { return pow(2, x); };
POINTWISE("log")(Value x) { return log(x); };
POINTWISE("log1p")(Value x) { return log1p(x); };
POINTWISE("log2")(Value x) { return log(x) / std::numbers::ln2; };
POINTWISE("log10")(Value x) { return log(x) / std::numbers::ln10; };
POINTWISE("sqrt")(Value x) { return sqrt(x); };
POINTWISE("rsqrt")(Value x) { return rsqrt(x); };

POINTWISE("sin")(Value x) { return sin(x); };
POINTWISE("cos")(Value x) { return cos(x); };
POINTWISE("tan")(Value x) { return tan(x); };
POINTWISE("asin")(Value x) { return asin(x); };
POINTWISE("acos")(Value x) { return acos(x); };
POINTWISE("atan")(Value x) { return atan(x); };
POINTWISE("atan2")(Value y, Value x) { return atan2(y, x); };
POINTWISE("sinh")(Value x) { return sinh(x); };
POINTWISE("cosh")(Value x) { return cosh(x); };
POINTWISE("tanh")(Value x) { return tanh(x); };
POINTWISE("asinh")(Value x) { return asinh(x); };
POINTWISE("acosh")(Value x) { return acosh(x); };
POINTWISE("atanh")(Value x) { return atanh(x); };

POINTWISE("erf")(Value x) { return erf(x); };
POINTWISE("erfc")(Value x) { return erfc(x); };

POINTWISE("sinc")(Value x) {
  const Value angle = std::numbers::pi * x;
  return select(x == 0, 1, sin(angle) / angle);
};

POINTWISE("hypot")(Value a, Value b) {
  return select(is_inf(a) | is_inf(b), kInf, abs(complex(a, b)));
};

// log(e^(unit a) + e^(unit b)) / unit.
Value log_add_exp(const Value& a, const Value& b, double unit) {
  const Value distance = select(a == b, 0, abs(a - b));  // inf - inf is NaN
  return maximum(a, b) + log1p(exp(-unit * distance)) / unit;
}

POINTWISE("logaddexp")(Value a, Value b) { return log_add_exp(a, b, 1); };
POINTWISE("logaddexp2")(Value a, Value b) { return log_add_exp(a, b, std::numbers::ln2); };

LOWER("logcumsumexp", kContiguous)(Wide x, Dim dim) {
  require_float(x);
  const auto add = [](const Value& a, const Value& b) { return log_add_exp(a, b, 1); };
  return scan(x, lowest(x.dtype()), dim, add);
};

POINTWISE("xlogy.Tensor")(Value x, Value y) {
  return select((x == 0) & ~is_nan(y), 0, x * log(y));
};

POINTWISE("special_xlog1py")(Value x, Value y) {
  return select((x == 0) & ~is_nan(y), 0, x * log1p(y));
};

POINTWISE("special_entr")(Value x) { return select(x < 0, -kInf, select(x == 0, 0, -x * log(x))); };

// A negative eps is none.
POINTWISE("logit")(Value x, std::optional<Scalar> eps) {
  if (eps) {
    const Value low = eps->cast(x.dtype());
    x = select(low < 0, x, select(x < low, low, minimum(x, 1 - low)));
  }
  return log(x / (1 - x));
};

POINTWISE("logit_backward")(Value grad, Value x, std::optional<Scalar> eps) {
  const Value given = eps ? eps->cast(x.dtype()) : scalar(-1, x.dtype());
  const Value low = maximum(given, 0);
  return select((x < low) | (x > 1 - low), select(given < 0, full_like(x, NAN), 0),
                grad / (x * (1 - x)));
};

}  // namespace
}  // namespace podling::ops
