// The portable form of attention. Long ones take a block of queries at a time, so that memory grows
// with the length and not with its square. A block sees whole rows of scores: the backward pass
// needs nothing from the forward pass but its output, and both round as the plain form does.
#pragma once

#include "ops/core/backend.h"
#include "ops/nn/attention.h"
#include "ops/random/threefry.h"

namespace podling::ops {

// Below this the scores take little more memory than the operands, and storing them is faster than
// computing them twice.
template <typename Size>
bool is_long_attention(const Size& rows, const Size& keys) {
  return rows * keys >= int64_t{2048} * 2048 && rows >= 512 && keys >= 512;
}

struct BlockedAttention : AttentionCall {
  struct Dropout {
    Words seed;
    Value chance;  // of being kept
    Value factor;
  };

  Values forward() const;
  // The bias's gradient comes last, if it is wanted.
  Values gradients(bool wants_bias) const;

  Precision precision;
  std::optional<Dropout> dropout;
};

}  // namespace podling::ops
