// The tails of the normal distribution, where erf and its inverse run out of digits.
#include <cmath>
#include <numbers>

#include "ops/core/lowering.h"
#include "ops/pointwise/floating.h"

namespace podling::ops {
namespace {

using std::numbers::inv_sqrtpi;
using std::numbers::pi;
using std::numbers::sqrt2;

// e^(x^2) erfc(x). Laplace's continued fraction takes over before either factor leaves the range.
Value erfcx(const Value& x) {
  constexpr int64_t kDepth = 28;
  const Value fraction = counted_loop(kDepth, {x}, [&](const Value& step, const Values& s) {
    return Values{x + convert(kDepth - step, x.dtype()) / (2 * s[0])};
  })[0];
  return select(x < 3, exp(x * x) * erfc(x), inv_sqrtpi / fraction);
}

// The quantile of a probability below 0.1, by Newton's method on the logarithm.
Value tail_quantile(const Value& p) {
  const Value t = -2 * log(p);
  const Value x = counted_loop(5, {-sqrt(t - log(2 * pi * t))}, [&](const Value&, const Values& s) {
    const Value scaled = erfcx(-s[0] / sqrt2);
    const Value excess = log(scaled / 2) + (t - s[0] * s[0]) / 2;
    return Values{s[0] - excess * std::sqrt(pi / 2) * scaled};
  })[0];
  return select(p == 0, -t, x);
}

// XLA's rounds x^2, which near 1 costs digits. A Newton step on erfc brings them back.
POINTWISE("erfinv")(Value x) {
  const Value y = erf_inv(x);
  const Value size = abs(y);
  const Value step = (erfc(size) - (1 - abs(x))) * exp(y * y) / (2 * inv_sqrtpi);
  return select((size > 1) & is_finite(y), copy_sign(size + step, y), y);
};

POINTWISE("special_erfcx")(Value x) { return erfcx(x); };

POINTWISE("special_log_ndtr")(Value x) {
  const Value t = x / sqrt2;
  return select(x < -1, log(erfcx(-t) / 2) - x * x / 2, log1p(-erfc(t) / 2));
};

POINTWISE("special_ndtri")(Value p) {
  const Value nearer = minimum(p, 1 - p);
  const Value tail = tail_quantile(nearer);
  return select(nearer < 0.1, select(p < 0.5, tail, -tail), sqrt2 * erf_inv(2 * p - 1));
};

}  // namespace
}  // namespace podling::ops
