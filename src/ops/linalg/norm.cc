// Vector norms and variances.
#include "ops/linalg/norm.h"

#include "ops/core/lowering.h"
#include "ops/pointwise/floating.h"

namespace podling::ops {
namespace {

Value squared_magnitude(const Value& x) {
  return is_complex(x.dtype()) ? real(x) * real(x) + imag(x) * imag(x) : x * x;
}

Value sum_of_powers(const Value& x, const Scalar& p, const Ints& dims) {
  if (p.is(2)) return sum(squared_magnitude(x), dims, kKeepDim);
  return sum(p.is(1) ? abs(x) : pow(abs(x), p.cast(real_dtype(x.dtype()))), dims, kKeepDim);
}

}  // namespace

bool is_special_order(double p) { return !(p > 0) || p == 1 || p == 2 || p == kInf; }

Value vector_norm(const Value& x, const Scalar& p, const Ints& dims) {
  const int64_t count = product(pick(x.shape(), dims));
  const auto known = p.constant();
  require(count > 0 || !known || (known->real >= 0 && !p.is(kInf)), "this norm needs elements");
  if (p.is(0)) return sum(convert(x != 0, real_dtype(x.dtype())), dims, kKeepDim);
  if (count == 1) return abs(x);
  if (p.is(kInf)) return max(abs(x), dims, kKeepDim);
  if (p.is(-kInf)) return min(abs(x), dims, kKeepDim);
  Value total = sum_of_powers(x, p, dims);
  if (p.is(1)) return total;
  if (p.is(2)) return sqrt(total);
  return pow(total, derive([](double order) { return 1 / order; }, p).cast(total.dtype()));
}

namespace {

constexpr Traits kOrder{.constant_if = is_special_order};

// In the precision of the result, which a `dtype` argument may have changed.
Value measured(const Value& x) {
  require(is_inexact(x.dtype()) && is_float(result_dtype()), "a norm needs inexact numbers");
  if (is_complex(x.dtype())) return convert(x, result_dtype() == kF64 ? kC128 : kC64);
  return widened(convert(x, result_dtype()));
}

LOWER("linalg_vector_norm norm.ScalarOpt_dim norm.ScalarOpt_dim_dtype", kOrder)
(Value x, std::optional<Scalar> p, Dims dims) {
  require(!p || !is_complex(p->dtype()), "expected a real order");
  return vector_norm(measured(x), p.value_or(Scalar(kF64, Scalar::Constant{.real = 2})), dims);
};

LOWER("linalg__powsum", kOrder)(Value x, Scalar p, Dims dims) {
  require(!p.is(0) && !p.is(kInf) && !p.is(-kInf), "this order is not a sum of powers");
  return sum_of_powers(measured(x), p, dims);
};

LOWER("renorm", {.layout = Traits::kContiguous, .constant_if = is_special_order})
(Wide x, Scalar p, Dim dim, Scalar max_norm) {
  const Scalar most = checked(
      max_norm, [](double it) { return it >= 0; }, "renorm: expected maxnorm to be >= 0 but got ");
  const Value norm = vector_norm(x, p, other_dims(x.rank(), {dim}));
  const Value limit = most.cast(norm.dtype());
  return x * convert(select(norm > limit, limit / (norm + 1e-7), 1), x.dtype());
};

// The variance and the mean.
Values moments(const Wide& x, const Dims& dims, const std::optional<Scalar>& correction) {
  require(is_inexact(x.dtype()), "a variance needs inexact numbers");
  const auto count = static_cast<double>(product(pick(x.shape(), dims)));
  // The second pass takes out the first one's rounding, so that equal elements have no variance.
  const Value estimate = mean(x, dims, kKeepDim);
  const Value error = mean(x - estimate, dims, kKeepDim);
  const Value centre = select(is_finite(error), estimate + error, estimate);
  const Value total = sum(squared_magnitude(x - centre), dims, kKeepDim);
  const auto freedom = [count](double lost) { return std::max(count - lost, 0.0); };
  if (correction && !correction->constant()) {
    return {total / derive(freedom, *correction).cast(total.dtype()), centre};
  }
  return {total / freedom(correction && correction->is(0) ? 0 : 1), centre};
}

constexpr Traits kCorrection{.constant_if = [](double lost) { return lost == 0 || lost == 1; }};

LOWER("var.correction", kCorrection)(Wide x, Dims dims, std::optional<Scalar> correction) {
  return moments(x, dims, correction)[0];
};

LOWER("std.correction", kCorrection)(Wide x, Dims dims, std::optional<Scalar> correction) {
  return sqrt(moments(x, dims, correction)[0]);
};

LOWER_AS(moments, "var_mean.correction", kCorrection);

LOWER("std_mean.correction", kCorrection)(Wide x, Dims dims, std::optional<Scalar> correction) {
  const Values both = moments(x, dims, correction);
  return Values{sqrt(both[0]), both[1]};
};

}  // namespace
}  // namespace podling::ops
