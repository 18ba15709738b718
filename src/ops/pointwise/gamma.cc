// The gamma function's relatives.
#include <numbers>

#include "ops/core/lowering.h"
#include "ops/pointwise/floating.h"

namespace podling::ops {
namespace {

using std::numbers::pi;

// B(2), B(4), ...: enough for float64 in asymptotic series whose argument is at least kLarge.
const std::vector<double> kBernoulli = {1.0 / 6,  -1.0 / 30,     1.0 / 42, -1.0 / 30,
                                        5.0 / 66, -691.0 / 2730, 7.0 / 6,  -3617.0 / 510};
constexpr double kLarge = 10;

Value anywhere(const Value& condition) { return max(condition, all_dims(condition)); }
Value is_pole(const Value& x) { return (x <= 0) & (x == floor(x)); }

// The sum of (q + k)^-s over k >= 0. CHLO's takes a fixed number of terms, too few for q < 0.
Value hurwitz_zeta(const Value& s, const Value& q) {
  const Value start = broadcast(select(is_pole(q), 1, q), broadcast_shapes(s.shape(), q.shape()));
  const Values head = while_loop(
      {full_like(start, 0), full_like(start, 0)},
      [&](const Values& state) { return anywhere(start + state[0] < kLarge); },
      [&](const Values& state) {
        const Value base = start + state[0];
        return Values{state[0] + 1, state[1] + pow(base, -s)};
      });

  // Euler and Maclaurin's formula gives the rest.
  const Value base = start + head[0];
  Value tail = base / (s - 1) + 0.5;
  Value factor = s / (2 * base);
  for (int k = 1; k <= std::ssize(kBernoulli); ++k) {
    tail = tail + kBernoulli[k - 1] * factor;
    factor = factor * (s + (2 * k - 1)) * (s + 2 * k) / (base * base * ((2 * k + 1) * (2 * k + 2)));
  }
  const Value term = pow(base, -s);
  const Value total = head[1] + select(term == 0, 0, term * tail);
  return select(s < 1, kNaN, select((s == 1) | is_pole(q), kInf, total));
}

Value psi(const Value& x) { return select(x == 0, -1 / x, select(x == kInf, x, digamma(x))); }

// Reflection keeps the sum short.
Value trigamma(const Value& x) {
  const Value mirrored = hurwitz_zeta(full_like(x, 2), select(x < 0.5, 1 - x, x));
  const Value sine = sin(pi * x);
  return select(x < 0.5, pi * pi / (sine * sine) - mirrored, mirrored);
}

POINTWISE("lgamma")(Value x) { return select(is_pole(x), kInf, lgamma(x)); };
POINTWISE("digamma")(Value x) { return psi(x); };
POINTWISE("special_zeta")(Value s, Value q) { return hurwitz_zeta(s, q); };

POINTWISE("polygamma")(int64_t n, Value x) {
  if (n <= 1) return n == 0 ? psi(x) : trigamma(x);
  const double factorial = std::tgamma(static_cast<double>(n + 1));
  return (n % 2 == 1 ? factorial : -factorial) * hurwitz_zeta(scalar(n + 1, x.dtype()), x);
};

// x^a e^-x / Gamma(a). For large a the three logarithms nearly cancel, so Stirling's series is
// used to cancel them exactly.
Value gamma_density(const Value& a, const Value& x) {
  std::vector<double> stirling;
  for (int k = 1; k <= std::ssize(kBernoulli); ++k) {
    stirling.push_back(kBernoulli[k - 1] / (2 * k * (2 * k - 1)));
  }
  const Value excess = (x - a) / a;
  // log(1 + e) - e, which near 0 is a series in e / (2 + e).
  const Value r = excess / (2 + excess);
  std::vector<double> odd;
  for (int k = 3; k < 25; k += 2) odd.push_back(2.0 / k);
  const Value gap =
      select(abs(r) < 0.2, r * (r * r * polynomial(r * r, odd) - excess), log(x / a) - excess);
  const Value large = sqrt(a / (2 * pi)) * exp(a * gap - polynomial(1 / (a * a), stirling) / a);
  return select(a < kLarge, exp(a * log(x) - x - lgamma(a)), large);
}

// P(a, x) / density, for x below a + 1.
Value lower_series(const Value& a, const Value& x) {
  return while_loop(
      {scalar(1, a.dtype()), 1 / a, 1 / a},
      [&](const Values& s) { return anywhere(s[1] > s[2] * (epsilon(a.dtype()) / 8)); },
      [&](const Values& s) {
        const Value term = s[1] * x / (a + s[0]);
        return Values{s[0] + 1, term, s[2] + term};
      })[2];
}

// Q(a, x) / density, for x above a + 1: Legendre's continued fraction, summed by Steed's method.
Value upper_fraction(const Value& a, const Value& x) {
  const Value first = 1 / (x - a + 1);
  return while_loop(
      {scalar(1, a.dtype()), first, first, first},
      [&](const Values& s) { return anywhere(abs(s[2]) > s[3] * (epsilon(a.dtype()) / 8)); },
      [&](const Values& s) {
        const Value& k = s[0];
        const Value carried = k * (a - k) * s[1];
        const Value ratio = 1 / (x - a + 2 * k + 1 + carried);
        const Value step = -carried * ratio * s[2];
        return Values{k + 1, ratio, step, s[3] + step};
      })[3];
}

Value incomplete_gamma(Value a, Value x, bool upper) {
  const Ints shape = broadcast_shapes(a.shape(), x.shape());
  a = broadcast(a, shape);
  x = broadcast(x, shape);
  const Value ordinary = (a > 0) & (x > 0) & is_finite(a) & is_finite(x);
  const Value by_series = (x - a < 1) & ordinary;
  const Value by_fraction = ~by_series & ordinary;
  // Elements that a loop does not serve get arguments that converge at once.
  const Value part =
      gamma_density(a, x) *
      select(by_series, lower_series(select(by_series, a, 1), select(by_series, x, 0)),
             upper_fraction(select(by_fraction, a, 1), select(by_fraction, x, 2)));
  const Value limit = convert(upper ? x < a : x > a, a.dtype());
  return select(ordinary, select(upper ? by_fraction : by_series, part, 1 - part),
                select((a >= 0) & (x >= 0) & (a != x), limit, kNaN));
}

POINTWISE("igamma")(Value a, Value x) { return incomplete_gamma(a, x, /*upper=*/false); };
POINTWISE("igammac")(Value a, Value x) { return incomplete_gamma(a, x, /*upper=*/true); };

}  // namespace
}  // namespace podling::ops
