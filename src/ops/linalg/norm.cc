// Vector norms and variances.
#include "ops/linalg/norm.h"

#include <cmath>

#include "ops/core/lowering.h"
#include "ops/pointwise/floating.h"

namespace podling::ops {
namespace {

Value squared_magnitude(const Value& x) {
  return is_complex(x.dtype()) ? real(x) * real(x) + imag(x) * imag(x) : x * x;
}

Value sum_of_powers(const Value& x, double p, const Ints& dims) {
  if (p == 2) return sum(squared_magnitude(x), dims, kKeepDim);
  return sum(p == 1 ? abs(x) : pow(abs(x), p), dims, kKeepDim);
}

}  // namespace

Value vector_norm(const Value& x, double p, const Ints& dims) {
  const int64_t count = product(pick(x.shape(), dims));
  require(count > 0 || (p >= 0 && p != kInf), "this norm needs elements");
  if (p == 0) return sum(convert(x != 0, real_dtype(x.dtype())), dims, kKeepDim);
  if (count == 1) return abs(x);
  if (p == kInf) return max(abs(x), dims, kKeepDim);
  if (p == -kInf) return min(abs(x), dims, kKeepDim);
  Value total = sum_of_powers(x, p, dims);
  if (p == 1) return total;
  return p == 2 ? sqrt(total) : pow(total, 1 / p);
}

namespace {

// In the precision of the result, which a `dtype` argument may have changed.
Value measured(const Value& x) {
  require(is_inexact(x.dtype()) && is_float(result_dtype()), "a norm needs inexact numbers");
  if (is_complex(x.dtype())) return convert(x, result_dtype() == kF64 ? kC128 : kC64);
  return convert(convert(x, result_dtype()), math_dtype(result_dtype()));
}

LOWER("linalg_vector_norm norm.ScalarOpt_dim norm.ScalarOpt_dim_dtype")
(Value x, std::optional<double> p, Dims dims) {
  return vector_norm(measured(x), p.value_or(2), dims);
};

LOWER("linalg__powsum")(Value x, double p, Dims dims) {
  require(p != 0 && std::isfinite(p), "this order is not a sum of powers");
  return sum_of_powers(measured(x), p, dims);
};

LOWER("renorm", {.layout = Traits::kContiguous})(Wide x, double p, Dim dim, Scalar max_norm) {
  const auto checked = [](double limit) {
    require(limit >= 0, "renorm: expected maxnorm to be >= 0 but got {}", limit);
    return limit;
  };
  const Value norm = vector_norm(x, p, other_dims(x.rank(), {dim}));
  const Value limit = derive(checked, max_norm).cast(norm.dtype());
  return x * convert(select(norm > limit, limit / (norm + 1e-7), 1), x.dtype());
};

// The variance and the mean.
Values moments(const Wide& x, const Dims& dims, std::optional<double> correction) {
  require(is_inexact(x.dtype()), "a variance needs inexact numbers");
  const auto count = static_cast<double>(product(pick(x.shape(), dims)));
  // The second pass takes out the first one's rounding, so that equal elements have no variance.
  const Value estimate = mean(x, dims, kKeepDim);
  const Value error = mean(x - estimate, dims, kKeepDim);
  const Value centre = select(is_finite(error), estimate + error, estimate);
  const double freedom = std::max(count - correction.value_or(1), 0.0);
  return {sum_of_powers(x - centre, 2, dims) / freedom, centre};
}

LOWER("var.correction")(Wide x, Dims dims, std::optional<double> correction) {
  return moments(x, dims, correction)[0];
};

LOWER("std.correction")(Wide x, Dims dims, std::optional<double> correction) {
  return sqrt(moments(x, dims, correction)[0]);
};

LOWER("var_mean.correction")(Wide x, Dims dims, std::optional<double> correction) {
  return moments(x, dims, correction);
};

LOWER("std_mean.correction")(Wide x, Dims dims, std::optional<double> correction) {
  const Values both = moments(x, dims, correction);
  return Values{sqrt(both[0]), both[1]};
};

}  // namespace
}  // namespace podling::ops
