// What a program takes, gives and multiplies, for a client that runs nothing.
#pragma once

#include "hlo/ir/type.h"

namespace podling::hlo {

struct Signature {
  struct Array {
    Type type;
    Ints shard_shape;
    bool on_host = false;
  };

  std::vector<Array> arguments;
  std::vector<Array> results;
  Ints aliased;              // the arguments whose memory a result takes over
  Ints undecided;            // the results that the compiler may split as it likes
  bool has_status = false;   // the last result tells whether a check has failed
  bool only_copies = false;  // it is no step, but moves a row of a stack on one device
  double product_flops = 0;  // as recorded, before the work is split over devices
};

}  // namespace podling::hlo
