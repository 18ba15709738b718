// Bessel functions of the orders 0 and 1, from their series and integrals.
#include <cmath>
#include <numbers>

#include "ops/core/lowering.h"
#include "ops/pointwise/floating.h"

namespace podling::ops {
namespace {

using std::numbers::egamma;
using std::numbers::ln2;
using std::numbers::pi;

// Below this, K and Y equal their leading terms.
constexpr double kTiny = 1e-9;

bool is_double(const Value& x) { return x.dtype() == kF64; }

// 1 + ratio(1) (1 + ratio(2) (...)).
Value nested_series(const Value& x, int64_t terms,
                    const std::function<Value(const Value&)>& ratio) {
  return counted_loop(terms, {full_like(x, 1)}, [&](const Value& step, const Values& s) {
    return Values{1 + ratio(convert(terms - step, x.dtype())) * s[0]};
  })[0];
}

// I for a `sign` of 1, and J for -1.
Value power_series(int order, const Value& x, double sign, int64_t terms) {
  const Value y = sign / 4 * x * x;
  const Value total =
      nested_series(x, terms, [&](const Value& k) { return y / (k * (k + order)); });
  return order == 0 ? total : x / 2 * total;
}

// I, or e^-|x| I.
Value bessel_i(int order, const Value& x, bool scaled) {
  // The asymptotic series gets no closer than e^-2x.
  const int64_t large = is_double(x) ? 20 : 9;
  const Value size = abs(x);
  const Value near = power_series(order, size, 1, 2 * large);
  const Value far =
      rsqrt(size) / std::sqrt(2 * pi) * nested_series(x, large + 8, [&](const Value& k) {
        return ((2 * k - 1) * (2 * k - 1) - 4 * order) / (8 * k) / size;
      });
  const Value value = scaled ? select(size < large, near * exp(-size), far)
                             : select(size < large, near, far * exp(size));
  return order == 0 ? value : select(x < 0, -value, value);
}

// The integral of e^-t t^(n - 1/2) (1 + w t / 2x)^(n - 1/2) / Gamma(n + 1/2) over t > 0, divided by
// sqrt(2x). With w = 1 it gives K, and with w = i Hankel's function. Putting t = 2x sinh(v)^2 makes
// the integrand smooth and even, so that the midpoint rule converges geometrically.
Value hankel_integral(int order, const Value& x, bool imaginary) {
  const int64_t nodes = is_double(x) ? 128 : 64;
  const double largest_t = is_double(x) ? 44 : 22;
  const Value width = asinh(sqrt(largest_t / 2 / x)) / nodes;
  const Value zero = full_like(x, 0);
  const auto add_node = [&](const Value& step, const Values& s) {
    const Value sine = sinh((convert(step, x.dtype()) + 0.5) * width);
    const Value square = sine * sine;
    const Value t = 2 * sine * (sine * x);
    const Value weight = (order == 0 ? exp(-t) : 2 * t * exp(-t)) * sqrt(1 + square) * width *
                         (2 * std::numbers::inv_sqrtpi);
    const Value root = sqrt(imaginary ? complex(1, square) : 1 + square);
    return Values{s[0] + convert(weight, root.dtype()) * (order == 0 ? 1 / root : root)};
  };
  return counted_loop(nodes, {imaginary ? complex(zero, zero) : zero}, add_node)[0];
}

Value leading_term_of_k(int order, const Value& x) {
  return select(x < 0, kNaN, order == 0 ? (ln2 - egamma) - log(x) : 1 / abs(x));
}

// e^x K.
Value scaled_bessel_k(int order, const Value& x) {
  const Value value = std::sqrt(pi) * hankel_integral(order, x, /*imaginary=*/false);
  return select(x < kTiny, leading_term_of_k(order, x) * exp(x), select(x == kInf, 0, value));
}

// J + iY, for x > 0.
Value hankel(int order, const Value& x) {
  // e^i(x - pi/4 - n pi/2) times sqrt(2). Subtracting the angles would round a large x.
  const Value plus = sin(x) + cos(x);
  const Value minus = sin(x) - cos(x);
  const Value phase = order == 0 ? complex(plus, minus) : complex(minus, -plus);
  return std::sqrt(2 / pi) * phase * hankel_integral(order, x, /*imaginary=*/true);
}

Value bessel_j(int order, const Value& x) {
  const Value size = abs(x);
  const Value value =
      select(size < 2, power_series(order, size, -1, 12), real(hankel(order, size)));
  return order == 0 ? value : select(x < 0, -value, value);
}

Value bessel_y(int order, const Value& x) {
  return select(x < kTiny, -2 / pi * leading_term_of_k(order, x), imag(hankel(order, x)));
}

POINTWISE("i0 special_modified_bessel_i0")(Value x) { return bessel_i(0, x, /*scaled=*/false); };
POINTWISE("special_i1 special_modified_bessel_i1")(Value x) {
  return bessel_i(1, x, /*scaled=*/false);
};
POINTWISE("special_i0e")(Value x) { return bessel_i(0, x, /*scaled=*/true); };
POINTWISE("special_i1e")(Value x) { return bessel_i(1, x, /*scaled=*/true); };

POINTWISE("special_modified_bessel_k0")(Value x) { return exp(-x) * scaled_bessel_k(0, x); };
POINTWISE("special_modified_bessel_k1")(Value x) { return exp(-x) * scaled_bessel_k(1, x); };
POINTWISE("special_scaled_modified_bessel_k0")(Value x) { return scaled_bessel_k(0, x); };
POINTWISE("special_scaled_modified_bessel_k1")(Value x) { return scaled_bessel_k(1, x); };

POINTWISE("special_bessel_j0")(Value x) { return bessel_j(0, x); };
POINTWISE("special_bessel_j1")(Value x) { return bessel_j(1, x); };
POINTWISE("special_bessel_y0")(Value x) { return bessel_y(0, x); };
POINTWISE("special_bessel_y1")(Value x) { return bessel_y(1, x); };

POINTWISE("special_spherical_bessel_j0")(Value x) {
  return select(x == 0, 1, select(is_inf(x), 0, sin(x) / x));
};

}  // namespace
}  // namespace podling::ops
