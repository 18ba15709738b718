#include "ops/nn/attention.h"

#include <cmath>

#include "ops/core/lowering.h"
#include "ops/nn/attention_mask.h"

namespace podling::ops {

Attention::Attention(const Value& query, const Value& key, const Value& value,
                     const Options& options)
    : scale_(options.scale.value_or(1 / std::sqrt(static_cast<double>(query.size(-1))))),
      precision_(options.precision),
      key_(key),
      value_(value) {
  require_float(query);
  require_same_dtype({query, key, value});
  require(query.rank() == 4 && key.rank() == 4 && value.rank() == 4 && key.numel() > 0 &&
              query.size(1) % key.size(1) == 0,
          "the keys and values do not suit the queries");
  query_ = grouped(query);

  Value scores = multiply(query_, {4}, key, {3}) * scale_;
  const Value never = lowest(scores.dtype());
  const Ints shape = {query.size(0), query.size(1), query.size(2), key.size(2)};
  if (const std::optional<Value>& bias = options.bias) {
    require(bias->dtype() == key.dtype() || bias->dtype() == kF32, "the mask has another dtype");
    scores = scores + grouped(broadcast(convert(*bias, scores.dtype()), shape));
  }
  if (options.allowed) scores = select(grouped(broadcast(*options.allowed, shape)), scores, never);
  // A query that may attend to nothing gives zeros, not NaN.
  const Value top = max(scores, {4}, kKeepDim);
  shift_ = select(top == never, 0, top);
  terms_ = exp(scores - shift_);
  factor_ = options.factor.value_or(scalar(1, terms_.dtype()));
  if (options.kept) kept_ = grouped(*options.kept);
  if (options.packs_terms) {
    // Without the barrier XLA keeps the float32 terms, and packs them again for the backward pass.
    packed_ =
        optimization_barrier({convert(kept_ ? select(*kept_, terms_, -terms_) : terms_, kBF16)})[0];
    terms_ = abs(convert(*packed_, kF32));
  }
  total_ = select(top == never, 1, sum(terms_, {4}, kKeepDim));
}

// Dividing last keeps the largest term exact in half types.
Value Attention::output() const {
  if (packed_)
    return ungrouped(multiply(maximum(*packed_, 0), {4}, value_, {2}) * (factor_ / total_));
  return ungrouped(multiply(dropped(terms_), {4}, value_, {2}) / total_);
}

Value Attention::log_sum() const { return squeeze(ungrouped(shift_ + log(total_)), 3); }

Attention::Gradients Attention::gradients(const Value& grad, const Value& output) const {
  const DType math = total_.dtype();
  const Value dy = grouped(grad);
  const Value weights = terms_ / total_;
  const Value expected = grouped(sum(convert(grad, math) * convert(output, math), {3}, kKeepDim));
  if (packed_) return packed_gradients(dy, expected);
  const Value dscores = weights * (dropped(multiply(dy, {4}, value_, {3})) - expected);
  return {ungrouped(multiply(dscores, {4}, key_, {2}) * scale_),
          multiply(dscores, {2, 3}, query_, {2, 3}) * scale_,
          multiply(dropped(weights), {2, 3}, dy, {2, 3}), ungrouped(dscores)};
}

Attention::Gradients Attention::packed_gradients(const Value& dy, const Value& expected) const {
  const Value dweights = convert(dot(dy, value_, {{4}, {3}, {0, 1}, {0, 1}}, precision_), kF32);
  const Value dscores =
      (maximum(convert(*packed_, kF32), 0) * dweights * factor_ - terms_ * expected) / total_;
  return {ungrouped(multiply(dscores, {4}, key_, {2}) * scale_),
          multiply(dscores, {2, 3}, query_, {2, 3}) * scale_,
          multiply(maximum(*packed_, 0), {2, 3}, convert(dy, kF32) * (factor_ / total_), {2, 3}),
          ungrouped(dscores)};
}

Value Attention::dropped(const Value& x) const {
  return kept_ ? x * select(*kept_, factor_, 0) : x;
}

Value Attention::grouped(const Value& x) const {
  return reshape(x, {x.size(0), key_.size(1), x.size(1) / key_.size(1), x.size(2), x.size(3)});
}

Value Attention::ungrouped(const Value& x) {
  return reshape(x, {x.size(0), x.size(1) * x.size(2), x.size(3), x.size(4)});
}

// For each key head, from operands in the inputs' dtype, to a result that is not rounded to it.
Value Attention::multiply(const Value& a, const Ints& a_dims, const Value& b,
                          const Ints& b_dims) const {
  const auto operand = [dtype = key_.dtype()](const Value& x) {
    return convert(convert(x, dtype), math_dtype(dtype));
  };
  return dot(operand(a), operand(b), {a_dims, b_dims, {0, 1}, {0, 1}}, precision_);
}

namespace {

Attention whole(const Value& query, const Value& key, const Value& value, double dropout,
                bool is_causal, const std::optional<Value>& mask, std::optional<double> scale) {
  require(dropout == 0, "this form of attention has no dropout");
  require(key.shape() == value.shape(), "the keys and values differ in shape");
  const auto allowed =
      AttentionMask{.is_causal = is_causal}.allowed(scalar(0, kI32), query.size(-2), key.size(-2));
  return {query, key, value, {scale, product_precision(), mask, allowed}};
}

LOWER("_scaled_dot_product_flash_attention_for_cpu")
(Value query, Value key, Value value, double dropout, bool is_causal, std::optional<Value> mask,
 std::optional<double> scale) {
  const Attention attention = whole(query, key, value, dropout, is_causal, mask, scale);
  return Values{attention.output(), attention.log_sum()};
};

// XLA sees that the weights are those of the forward pass, and computes them once.
LOWER("_scaled_dot_product_flash_attention_for_cpu_backward")
(Value grad, Value query, Value key, Value value, Value output, Unused /*log_sum*/, double dropout,
 bool is_causal, std::optional<Value> mask, std::optional<double> scale) {
  const Attention::Gradients d =
      whole(query, key, value, dropout, is_causal, mask, scale).gradients(grad, output);
  return Values{d.query, d.key, d.value};
};

}  // namespace
}  // namespace podling::ops
