// Distributions.
#include <cmath>

#include "ops/lowering.h"
#include "ops/threefry.h"

namespace podling::ops {
namespace {

constexpr Traits kInPlace{.without_meta = true};

Scalar probability(const Scalar& p) {
  const auto check = [](double value) {
    require(value >= 0 && value <= 1, "expected p to be in [0, 1], but got p={}", value);
    return value;
  };
  return derive(check, p);
}

Value coin_flips(const Value& x, const Scalar& p) {
  const DType dtype = x.dtype() == kF64 ? kF64 : kF32;
  return random_uniform(x.shape(), dtype) < probability(p).as(dtype);
}

LOWER("bernoulli_.float", kInPlace)(Value x, Scalar p) { return coin_flips(x, p); };

LOWER("uniform_", kInPlace)(Value x, Scalar from, Scalar to) {
  const auto width = [](double low, double high) {
    require(low <= high, "uniform_ expects to return a [from, to) range, but found from={} > to={}",
            low, high);
    return high - low;
  };
  const Value unit = random_uniform(x.shape(), x.dtype());
  const Value low = from.as(unit.dtype());
  const Value result = convert(low + unit * derive(width, from, to).as(unit.dtype()), x.dtype());
  // Rounding can reach the excluded end.
  return select(result == to.as(x.dtype()), convert(low, x.dtype()), result);
};

LOWER("normal_", kInPlace)(Value x, Scalar mean, Scalar deviation) {
  const auto check = [](double value) {
    require(value >= 0, "normal expects std >= 0.0, but found std {}", value);
    return value;
  };
  const Value unit = random_normal(x.shape(), x.dtype());
  return mean.as(unit.dtype()) + unit * derive(check, deviation).as(unit.dtype());
};

}  // namespace
}  // namespace podling::ops
