// Loops and branches around the user's code. Their bodies stand among the program's other
// instructions, between markers, so that every pass sees them. passes/nesting.h then makes regions.
#pragma once

#include "hlo/ir/builder.h"

namespace podling::hlo {

// The detail of a marker. A body is what lies between the arguments of its scope and its end.
struct Marker {
  enum Kind : uint8_t {
    kScope,
    kArgument,  // of a value and a scope
    kLoop,      // of a scope, the first state and the next
    kBranch,    // of two scopes, a predicate, and the results of each
  };
  static constexpr int64_t kNone = -1;

  Kind kind;
  // Of an argument, its place in a loop's state. Of a loop, how far the first of its state counts;
  // with none, that says whether to go on.
  int64_t number = kNone;
};

// The body takes the state, a row of each sliced operand, and the rest. It gives the next state,
// then what is stacked, then what is summed.
struct Scan {
  int64_t count = 0;
  bool reverse = false;
  int64_t state = 0;
  int64_t sliced = 0;
  int64_t summed = 0;
  // For a compiler that would widen a whole stack of narrow floats to write one row.
  bool stacks_bits = false;
};
Fragment scan_loop(const Fragment& body, const Scan& scan);

// The body gives the next of its first operands, of which the very first says whether to go on.
Fragment while_loop(const Fragment& body);

// Takes a predicate, then the operands of both. It gives the `shared` first results of the one that
// runs, then the others of both, which are zeros for the one that does not.
Fragment conditional(const Fragment& if_true, const Fragment& if_false, int64_t shared);

}  // namespace podling::hlo
