// Activation functions, softmax, and their gradients.
#include <numbers>

#include "ops/core/lowering.h"

namespace podling::ops {
namespace {

using std::numbers::inv_sqrtpi;
using std::numbers::sqrt2;

constexpr double kGeluScale = sqrt2 * inv_sqrtpi;
constexpr double kGeluCubic = 0.044715;

// XLA's erf levels off a rounding error away from -1, which a large x would magnify.
Value normal_cdf(const Value& x) { return select(x < -8.5, 0, 0.5 * (1 + erf(x * (1 / sqrt2)))); }

Value gelu_tanh(const Value& x) { return tanh(kGeluScale * (x + kGeluCubic * x * x * x)); }

POINTWISE("relu")(Value x) { return maximum(x, 0); };

// A ReLU's threshold is worth no argument.
POINTWISE("threshold_backward", {.constant_if = [](double threshold) { return threshold == 0; }})
(Value grad, Value x, Scalar threshold) { return select(x <= threshold.as(x.dtype()), 0, grad); };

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

POINTWISE("threshold")(Value x, Scalar threshold, Scalar value) {
  return select(x <= threshold.as(x.dtype()), value.as(x.dtype()), x);
};

POINTWISE("leaky_relu")(Value x, Scalar slope) {
  return select(x > 0, x, x * slope.as(x.dtype()));
};

// The CPU judges a call once for each signature, and may refuse these.
constexpr Traits kNegativeIsStatic{.constant_if = [](double number) { return !(number >= 0); }};

POINTWISE("leaky_relu_backward", kNegativeIsStatic)(Value grad, Value x, Scalar slope) {
  return select(x > 0, grad, grad * slope.as(x.dtype()));
};

POINTWISE("_prelu_kernel")(Value x, Value slope) { return select(x > 0, x, x * slope); };

POINTWISE("_prelu_kernel_backward")(Value grad, Value x, Value slope) {
  return Values{select(x > 0, grad, grad * slope), select(x > 0, 0, grad * x)};
};

POINTWISE("elu")(Value x, Scalar alpha, Scalar scale, Scalar input_scale) {
  const Value outer = scale.as(x.dtype());
  return select(x < 0, expm1(x * input_scale.as(x.dtype())) * (alpha.as(x.dtype()) * outer),
                x * outer);
};

POINTWISE("elu_backward", kNegativeIsStatic)
(Value grad, Scalar alpha, Scalar scale, Scalar input_scale, bool is_result, Value x) {
  const Value outer = scale.as(x.dtype());
  const Value inner = input_scale.as(x.dtype());
  const Value limit = alpha.as(x.dtype()) * outer;
  const Value curve = is_result ? x + limit : limit * exp(x * inner);
  return select(x <= 0, grad * inner * curve, grad * outer);
};

POINTWISE("hardtanh")(Value x, Scalar low, Scalar high) {
  return clamp(x, low.as(x.dtype()), high.as(x.dtype()));
};

POINTWISE("hardtanh_backward")(Value grad, Value x, Scalar low, Scalar high) {
  return select((x <= low.as(x.dtype())) | (x >= high.as(x.dtype())), 0, grad);
};

POINTWISE("hardsigmoid")(Value x) { return clamp(x + 3, 0, 6) / 6; };
POINTWISE("hardsigmoid_backward")(Value grad, Value x) { return select(abs(x) < 3, grad / 6, 0); };
POINTWISE("hardswish")(Value x) { return x * clamp(x + 3, 0, 6) / 6; };

POINTWISE("hardswish_backward")(Value grad, Value x) {
  return select(x <= -3, 0, select(x < 3, grad * (x / 3 + 0.5), grad));
};

// The CPU rounds the bound to the tensor's dtype.
Value is_shrunk(const Value& x, const Scalar& bound) {
  return abs(x) <= convert(bound.as(result_dtype()), x.dtype());
}

POINTWISE("hardshrink")(Value x, Scalar bound) { return select(is_shrunk(x, bound), 0, x); };

POINTWISE("softshrink", kNegativeIsStatic)(Value x, Scalar bound) {
  return x - clamp(x, -bound.as(x.dtype()), bound.as(x.dtype()));
};

POINTWISE("hardshrink_backward softshrink_backward")(Value grad, Value x, Scalar bound) {
  return select(is_shrunk(x, bound), 0, grad);
};

POINTWISE("softplus")(Value x, Scalar beta, Scalar threshold) {
  const Value sharpness = beta.as(x.dtype());
  return select(x * sharpness > threshold.as(x.dtype()), x, log1p(exp(x * sharpness)) / sharpness);
};

POINTWISE("softplus_backward")(Value grad, Value x, Scalar beta, Scalar threshold) {
  const Value scaled = x * beta.as(x.dtype());
  return select(scaled > threshold.as(x.dtype()), grad, grad * logistic(scaled));
};

Value mish_gate(const Value& x) { return tanh(log1p(exp(x))); }

POINTWISE("mish")(Value x) { return x * mish_gate(x); };

POINTWISE("mish_backward")(Value grad, Value x) {
  const Value gate = mish_gate(x);
  return grad * (gate + x * logistic(x) * (1 - gate * gate));
};

POINTWISE("log_sigmoid_forward", kContiguous)(Value x) {
  const Value buffer = exp(-abs(x));
  return Values{minimum(x, 0) - log1p(buffer), buffer};
};

POINTWISE("log_sigmoid_backward")(Value grad, Value x) { return grad * logistic(-x); };

// The linear half of x, and the gate that the other half makes.
std::pair<Value, Value> glu_halves(const Value& x, int64_t dim) {
  require_float(x);
  require(x.size(dim) % 2 == 0, "the dimension cannot be halved");
  const int64_t half = x.size(dim) / 2;
  return {slice_in_dim(x, dim, 0, half), logistic(slice_in_dim(x, dim, half, 2 * half))};
}

LOWER("glu")(Wide x, Dim dim) {
  const auto [linear, gate] = glu_halves(x, dim);
  return linear * gate;
};

LOWER("glu_backward")(Wide grad, Wide x, Dim dim) {
  const auto [linear, gate] = glu_halves(x, dim);
  return concatenate({grad * gate, (1 - gate) * gate * linear * grad}, dim);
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

LOWER("_softmax", kContiguous)(Wide x, Dim dim) { return softmax(x, dim); };

// A row that is masked out entirely gives zeros, not NaN.
LOWER("_safe_softmax", kContiguous)(Wide x, Dim dim) {
  x = widened(convert(x, result_dtype()));
  return select(max(x, {dim}, kKeepDim) == lowest(x.dtype()), 0, softmax(x, dim));
};

LOWER("_log_softmax", kContiguous)(Wide x, Dim dim) {
  const Value logits = shifted(x, dim);
  return logits - log(sum(exp(logits), {dim}, kKeepDim));
};

LOWER("_softmax_backward_data", kContiguous)(Wide grad, Wide y, Dim dim) {
  require_float(y);
  return y * (grad - sum(grad * y, {dim}, kKeepDim));
};

LOWER("_log_softmax_backward_data", kContiguous)(Wide grad, Wide y, Dim dim) {
  require_float(y);
  return grad - exp(y) * sum(grad, {dim}, kKeepDim);
};

}  // namespace
}  // namespace podling::ops
