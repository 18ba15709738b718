#include "hlo/ops/barrier.h"

namespace podling::hlo {

Values optimization_barrier(const Values& xs) {
  return Builder::current().emit("stablehlo.optimization_barrier", xs, types_of(xs));
}

}  // namespace podling::hlo
