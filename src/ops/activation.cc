// Activation functions, softmax, and their gradients.
#include <numbers>

#include "ops/lowering.h"

namespace podling::ops {
namespace {

using std::numbers::inv_sqrtpi;
using std::numbers::sqrt2;

constexpr double kGeluScale = sqrt2 * inv_sqrtpi;
constexpr double kGeluCubic = 0.044715;

Value normal_cdf(const Value& x) { return 0.5 * (1 + erf(x * (1 / sqrt2))); }
Value gelu_tanh(const Value& x) { return tanh(kGeluScale * (x + kGeluCubic * x * x * x)); }

POINTWISE("relu")(Value x) { return maximum(x, 0); };

POINTWISE("threshold_backward")(Value grad, Value x, double threshold) {
  return select(x <= threshold, 0, grad);
};

POINTWISE("sigmoid")(Value x) { return logistic(x); };
POINTWISE("sigmoid_backward")(Value grad, Value y) { return grad * conj((1 - y) * y); };
POINTWISE("tanh_backward")(Value grad, Value y) { return grad * conj(1 - y * y); };

POINTWISE("silu")(Value x) { return x * logistic(x); };

POINTWISE("silu_backward")(Value grad, Value x) {
  const Value gate = logistic(x);
  return grad * gate * (1 + x * (1 - gate));
};

POINTWISE("gelu")(Value x, std::string approximate) {
  return approximate == "tanh" ? 0.5 * x * (1 + gelu_tanh(x)) : x * normal_cdf(x);
};

POINTWISE("gelu_backward")(Value grad, Value x, std::string approximate) {
  if (approximate != "tanh") {
    return grad * (normal_cdf(x) + x * exp(-0.5 * x * x) * (inv_sqrtpi / sqrt2));
  }
  const Value t = gelu_tanh(x);
  const Value slope = kGeluScale * (1 + 3 * kGeluCubic * x * x);
  return grad * 0.5 * (1 + t + x * (1 - t * t) * slope);
};

// Keeps exp() finite.
Value shifted(const Wide& x, int64_t dim) {
  require_float(x);
  return x - max(x, {dim}, kKeepDim);
}

Value softmax(const Wide& x, int64_t dim) {
  const Value weights = exp(shifted(x, dim));
  return weights / sum(weights, {dim}, kKeepDim);
}

constexpr Traits kContiguous{.layout = Traits::kContiguous};

LOWER("_softmax", kContiguous)(Wide x, Dim dim) { return softmax(x, dim); };

// A row that is masked out entirely gives zeros, not NaN.
LOWER("_safe_softmax", kContiguous)(Wide x, Dim dim) {
  x = {convert(convert(x, result_dtype()), math_dtype(result_dtype())), result_dtype()};
  return select(max(x, {dim}, kKeepDim) == lowest(x.dtype()), 0, softmax(x, dim));
};

LOWER("_log_softmax", kContiguous)(Wide x, Dim dim) {
  const Value logits = shifted(x, dim);
  return logits - log(sum(exp(logits), {dim}, kKeepDim));
};

LOWER("_softmax_backward_data", kContiguous)(Wide grad, Wide y, Dim dim) {
  return y * (grad - sum(grad * y, {dim}, kKeepDim));
};

LOWER("_log_softmax_backward_data", kContiguous)(Wide grad, Wide y, Dim dim) {
  return grad - exp(y) * sum(grad, {dim}, kKeepDim);
};

}  // namespace
}  // namespace podling::ops
