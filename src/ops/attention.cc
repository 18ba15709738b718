// Attention and its gradients. Batch and heads stay dimensions of their own, so that both can be
// sharded, and half types are multiplied as they are.
#include <cmath>

#include "ops/lowering.h"

namespace podling::ops {
namespace {

// Queries, and whatever has a row for each, are [batch, key heads, query heads of each, rows, ...].
// Keys and values are [batch, key heads, rows, features].
struct Attention {
  Attention(const Value& q, const Value& k, const Value& v, double dropout, bool is_causal,
            const std::optional<Value>& mask, std::optional<double> given_scale)
      : dtype(q.dtype()), key(k), value(v) {
    require_float(q);
    require_same_dtype({q, k, v});
    require(q.rank() == 4 && k.rank() == 4 && k.shape() == v.shape() && k.numel() > 0 &&
                q.size(1) % k.size(1) == 0,
            "the keys and values do not suit the queries");
    require(dropout == 0, "this form of attention has no dropout");
    scale = given_scale.value_or(1 / std::sqrt(static_cast<double>(q.size(3))));
    query = grouped(q);

    Value scores = multiply(query, {4}, key, {3}) * scale;
    if (mask) {
      require(mask->dtype() == dtype || mask->dtype() == kF32, "expected a mask to add");
      const Ints shape = {q.size(0), q.size(1), q.size(2), k.size(2)};
      scores = scores + grouped(broadcast(convert(*mask, scores.dtype()), shape));
    }
    const Value never = lowest(scores.dtype());
    if (is_causal) {
      scores = select(iota(scores.shape(), 4, kI32) > iota(scores.shape(), 3, kI32), never, scores);
    }
    // A query that may attend to nothing gives zeros, not NaN.
    const Value top = max(scores, {4}, kKeepDim);
    const Value shift = select(top == never, 0, top);
    const Value terms = exp(scores - shift);
    const Value total = select(top == never, 1, sum(terms, {4}, kKeepDim));
    weights = terms / total;
    log_sum = shift + log(total);
  }

  Value grouped(const Value& x) const {
    return reshape(x, {x.size(0), key.size(1), x.size(1) / key.size(1), x.size(2), x.size(3)});
  }

  // For each key head, from operands in the inputs' dtype, to a result that is not rounded to it.
  Value multiply(const Value& a, const Ints& a_dims, const Value& b, const Ints& b_dims) const {
    const auto operand = [&](const Value& x) {
      return convert(convert(x, dtype), math_dtype(dtype));
    };
    return dot(operand(a), operand(b), {a_dims, b_dims, {0, 1}, {0, 1}}, product_precision());
  }

  DType dtype;
  double scale;
  Value query, key, value;
  Value weights, log_sum;
};

LOWER("_scaled_dot_product_flash_attention_for_cpu")
(Value query, Value key, Value value, double dropout, bool is_causal, std::optional<Value> mask,
 std::optional<double> scale) {
  const Attention a(query, key, value, dropout, is_causal, mask, scale);
  return Values{a.multiply(a.weights, {4}, value, {2}), a.log_sum};
};

// XLA sees that the weights are those of the forward pass, and computes them once.
LOWER("_scaled_dot_product_flash_attention_for_cpu_backward")
(Value grad, Value query, Value key, Value value, Unused /*output*/, Unused /*log_sum*/,
 double dropout, bool is_causal, std::optional<Value> mask, std::optional<double> scale) {
  const Attention a(query, key, value, dropout, is_causal, mask, scale);
  const Value dy = a.grouped(grad);
  const Value dweights = a.multiply(dy, {4}, value, {3});
  const Value dscores = a.weights * (dweights - sum(dweights * a.weights, {4}, kKeepDim));
  return Values{a.multiply(dscores, {4}, key, {2}) * a.scale,
                a.multiply(dscores, {2, 3}, a.query, {2, 3}) * a.scale,
                a.multiply(a.weights, {2, 3}, dy, {2, 3})};
};

}  // namespace
}  // namespace podling::ops
