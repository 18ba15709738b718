// Linear maps along one dimension whose few coefficients are known on the host. Applied to each
// dimension in turn they resize, pool and cut patches, and their transposes are the gradients.
#pragma once

#include "ops/core/call.h"

namespace podling::ops {

struct Tap {
  int64_t input;
  double weight = 1;
};

struct Taps {
  int64_t inputs;
  std::vector<std::vector<Tap>> outputs;  // what each is the sum of

  Taps transposed() const;
};

// Replaces `dim` with two dimensions: the outputs, and the inputs that each one reads. An output
// with fewer taps than others repeats its last.
Value read_taps(const Value& x, int64_t dim, const Taps& taps);
Value apply_taps(const Value& x, int64_t dim, const Taps& taps);

}  // namespace podling::ops
