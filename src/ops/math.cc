// Elementary and special functions.
#include <numbers>

#include "ops/lowering.h"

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
POINTWISE("erfinv")(Value x) { return erf_inv(x); };
POINTWISE("lgamma")(Value x) { return lgamma(x); };

}  // namespace
}  // namespace podling::ops
