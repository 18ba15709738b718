// Orthogonal polynomials, by their three-term recurrences. The degree is a tensor.
#include "ops/core/lowering.h"
#include "ops/pointwise/floating.h"

namespace podling::ops {
namespace {

// The polynomial of degree k + 1, from those of the degrees k and k - 1.
using Recurrence = std::function<Value(const Value& k, const Value& now, const Value& before)>;

// The degree is truncated, and one that is negative or not finite gives 0.
Value evaluate(const Value& degree, const Value& linear, const Recurrence& next) {
  const Value first = broadcast(linear, broadcast_shapes(linear.shape(), degree.shape()));
  const Value n = select(is_finite(degree) & (degree > -1), convert(degree, kI32), -1);
  const auto unfinished = [&](const Values& s) { return (s[0] < n) & ~is_nan(s[1]); };
  const Value value = while_loop(
      {scalar(1, kI32), first, full_like(first, 1)},
      [&](const Values& s) { return max(unfinished(s), all_dims(first)); },
      [&](const Values& s) {
        const Value higher = next(convert(s[0], first.dtype()), s[1], s[2]);
        return Values{s[0] + 1, select(unfinished(s), higher, s[1]), s[1]};
      })[1];
  return select(n < 0, 0, select(n == 0, 1, value));
}

// The four kinds differ in their polynomial of degree 1 only.
Value chebyshev(const Value& x, const Value& n, double slope, double offset) {
  return evaluate(n, slope * x + offset, [&](const Value&, const Value& now, const Value& before) {
    return 2 * x * now - before;
  });
}

Value hermite(const Value& x, const Value& n, double scale) {
  const int first_refused = x.dtype() == kF64 ? 513 : 129;  // PyTorch's limits
  const Value refused = is_finite(n) & (n >= first_refused);
  const auto next = [&](const Value& k, const Value& now, const Value& before) {
    return scale * (x * now - k * before);
  };
  return select(refused, kNaN, evaluate(select(refused, 0, n), scale * x, next));
}

POINTWISE("special_chebyshev_polynomial_t")(Value x, Value n) { return chebyshev(x, n, 1, 0); };
POINTWISE("special_chebyshev_polynomial_u")(Value x, Value n) { return chebyshev(x, n, 2, 0); };
POINTWISE("special_chebyshev_polynomial_v")(Value x, Value n) { return chebyshev(x, n, 2, -1); };
POINTWISE("special_chebyshev_polynomial_w")(Value x, Value n) { return chebyshev(x, n, 2, 1); };

POINTWISE("special_shifted_chebyshev_polynomial_t")(Value x, Value n) {
  return chebyshev(2 * x - 1, n, 1, 0);
};

POINTWISE("special_shifted_chebyshev_polynomial_u")(Value x, Value n) {
  return chebyshev(2 * x - 1, n, 2, 0);
};

POINTWISE("special_shifted_chebyshev_polynomial_v")(Value x, Value n) {
  return chebyshev(2 * x - 1, n, 2, -1);
};

POINTWISE("special_shifted_chebyshev_polynomial_w")(Value x, Value n) {
  return chebyshev(2 * x - 1, n, 2, 1);
};

POINTWISE("special_hermite_polynomial_h")(Value x, Value n) { return hermite(x, n, 2); };
POINTWISE("special_hermite_polynomial_he")(Value x, Value n) { return hermite(x, n, 1); };

POINTWISE("special_laguerre_polynomial_l")(Value x, Value n) {
  return evaluate(n, 1 - x, [&](const Value& k, const Value& now, const Value& before) {
    return ((2 * k + (1 - x)) * now - k * before) / (k + 1);
  });
};

POINTWISE("special_legendre_polynomial_p")(Value x, Value n) {
  return evaluate(n, x, [&](const Value& k, const Value& now, const Value& before) {
    return ((2 * k + 1) * x * now - k * before) / (k + 1);
  });
};

}  // namespace
}  // namespace podling::ops
