#include "hlo/barrier.h"

namespace podling::hlo {

Values optimization_barrier(const Values& xs) {
  std::vector<Type> types;
  types.reserve(xs.size());
  for (const Value& x : xs) types.push_back(x.type);
  return Builder::current().emit("stablehlo.optimization_barrier", xs, types);
}

}  // namespace podling::hlo
