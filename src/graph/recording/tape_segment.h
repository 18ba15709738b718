#pragma once

#include "graph/recording/step.h"

namespace podling::graph {

// A stretch of a tape, which can be appended again with other operands.
struct TapeSegment {
  // An operand that it does not compute itself. One with neither a value nor a draw is a scalar.
  struct Outside {
    const Value* value = nullptr;  // only to tell which it was
    Scalar scalar;
    // Set for the first of the three inputs that Tape::random_state made for this seed and offset.
    std::optional<std::pair<uint64_t, uint64_t>> draw;
    Ref ref = 0;  // on the tape that it was taken from
  };

  // Its slots count from 0, and ~i names outside[i].
  Step body;
  std::vector<Outside> outside;  // in the order that a tape must take them
  Ref first_slot = 0;            // on the tape that it was taken from
};

}  // namespace podling::graph
