// Which keys each query sees. PyTorch gives that as one dense mask, which defeats a fused kernel,
// so its parts are recovered from the instructions that compute it.
#pragma once

#include "hlo/ops/ops.h"

namespace podling::ops {

// A query sees the keys that every part allows.
struct AttentionMask {
  // Of a mask of rank 4, in the current Builder, for scores [batch, heads, rows, keys].
  static AttentionMask of(const std::optional<hlo::Value>& given, bool is_causal,
                          const hlo::Ints& scores);

  // For `count` rows from the int32 `first` on and the first `keys` keys: a boolean that
  // broadcasts to their scores. Nothing if they see all.
  std::optional<hlo::Value> allowed(const hlo::Value& first, int64_t count, int64_t keys) const;
  // Whether some query might see no key.
  bool may_hide_all() const { return query_segments || dense || rows; }

  // Its values, with the factors 0 for the batch and 1 for heads; and itself with others for them.
  void list(hlo::Values& values, std::vector<hlo::Ints>& factors) const;
  AttentionMask with(hlo::Values::const_iterator values) const;

  bool is_causal = false;
  // If not 0, with `is_causal`: how many keys a query sees, its own position included.
  int64_t window = 0;
  // int32 [batch, rows] and [batch, keys]. A query sees keys of its own number, and so no padding.
  std::optional<hlo::Value> query_segments, key_segments;
  // Booleans of rank 4, which broadcast. The second has one column.
  std::optional<hlo::Value> dense, rows;
  // Added to the scores.
  std::optional<hlo::Value> bias;
};

// Of a mask of rank 4 that broadcasts, the part for these rows and keys.
hlo::Value block_of_mask(const hlo::Value& mask, const hlo::Value& first, int64_t count,
                         int64_t keys);

}  // namespace podling::ops
