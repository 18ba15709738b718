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
    terms = exp(scores - shift);
    total = select(top == never, 1, sum(terms, {4}, kKeepDim));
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
  Value terms, total, log_sum;  // the weights are terms / total
};

LOWER("_scaled_dot_product_flash_attention_for_cpu")
(Value query, Value key, Value value, double dropout, bool is_causal, std::optional<Value> mask,
 std::optional<double> scale) {
  const Attention a(query, key, value, dropout, is_causal, mask, scale);
  // Dividing last keeps the largest term exact in half types.
  return Values{a.multiply(a.terms, {4}, value, {2}) / a.total, a.log_sum};
};

// XLA sees that the weights are those of the forward pass, and computes them once.
LOWER("_scaled_dot_product_flash_attention_for_cpu_backward")
(Wide grad, Value query, Value key, Value value, Wide output, Unused /*log_sum*/, double dropout,
 bool is_causal, std::optional<Value> mask, std::optional<double> scale) {
  const Attention a(query, key, value, dropout, is_causal, mask, scale);
  const Value dy = a.grouped(grad);
  const Value weights = a.terms / a.total;
  const Value expected = a.grouped(sum(grad * output, {3}, kKeepDim));
  const Value dscores = weights * (a.multiply(dy, {4}, value, {3}) - expected);
  return Values{a.multiply(dscores, {4}, key, {2}) * a.scale,
                a.multiply(dscores, {2, 3}, a.query, {2, 3}) * a.scale,
                a.multiply(weights, {2, 3}, dy, {2, 3})};
};

}  // namespace
}  // namespace podling::ops
