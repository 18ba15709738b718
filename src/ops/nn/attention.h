// Attention and its gradients. Batch and heads stay dimensions of their own, so that both can be
// sharded, and half types are multiplied as they are.
#pragma once

#include "ops/core/call.h"

namespace podling::ops {

// All values are [batch, heads, rows, ...], where several query heads may share a key head.
class Attention {
 public:
  struct Options {
    std::optional<double> scale;
    Precision precision;
    // Both broadcast to the scores. One is added to them; the other is true where a query may
    // attend.
    std::optional<Value> bias, allowed;
    // For dropout: whether each weight is kept, and the factor of those that are.
    std::optional<Value> kept, factor;
    // Keep the terms for the backward pass in bfloat16, with dropout's coin as their sign. That is
    // a quarter of the memory, for one more rounding. It needs operands of that dtype.
    bool packs_terms = false;
  };

  // These are not rounded to the operands' dtype.
  struct Gradients {
    Value query, key, value, scores;
  };

  Attention(const Value& query, const Value& key, const Value& value, const Options& options);

  Value output() const;
  Value log_sum() const;
  Gradients gradients(const Value& grad, const Value& output) const;

 private:
  // To and from [batch, key heads, query heads of each, rows, ...].
  Value grouped(const Value& x) const;
  static Value ungrouped(const Value& x);
  Value multiply(const Value& a, const Ints& a_dims, const Value& b, const Ints& b_dims) const;
  Value dropped(const Value& x) const;
  Gradients packed_gradients(const Value& dy, const Value& expected) const;

  double scale_;
  Precision precision_;
  Value query_, key_, value_;
  std::optional<Value> kept_, packed_;
  Value factor_;
  Value shift_, terms_, total_;  // the weights are terms / total
};

}  // namespace podling::ops
