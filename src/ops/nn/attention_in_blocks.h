// The portable form of attention. Long ones take a block of queries at a time, so that memory grows
// with the length and not with its square. A block sees whole rows of scores: the backward pass
// needs nothing from the forward pass but its output, and both round as the plain form does.
#pragma once

#include "ops/nn/attention.h"
#include "ops/nn/attention_mask.h"
#include "ops/random/threefry.h"

namespace podling::ops {

// Below this the scores take little more memory than the operands, and storing them is faster than
// computing them twice.
template <typename Size>
bool is_long_attention(const Size& rows, const Size& keys) {
  return rows * keys >= int64_t{2048} * 2048 && rows >= 512 && keys >= 512;
}

struct BlockedAttention {
  struct Dropout {
    Words seed;
    Value chance;  // of being kept
    Value factor;
  };

  // The output and each row's log-sum-exp.
  Values forward() const;
  // Those of the query, the key, the value and, if it is wanted, the bias.
  Values gradients(const Value& grad, const Value& output, bool wants_bias) const;

  Value query, key, value;
  AttentionMask mask;
  double scale;
  Precision precision;
  std::optional<Dropout> dropout;
};

}  // namespace podling::ops
