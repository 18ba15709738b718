#include "passes/spmd/stationary_weights.h"

#include <algorithm>

namespace podling::passes {
namespace {

// A smaller weight's gather hides behind the layer before, and the rows' cannot.
constexpr int64_t kFewestElements = 1 << 25;

}  // namespace

std::optional<std::array<Axes, 3>> around_stationary_weight(const Instruction& it,
                                                            const Propagation& propagation) {
  const int operand = it.form() == Form::kDot ? propagation.weight_operand(it) : -1;
  if (operand < 0 || propagation.mesh() == nullptr) return std::nullopt;
  const Rule& rule = it.operation->rule;
  const std::array values = {it.operands[0], it.operands[1], it.results[0]};
  const std::array factors = {rule.operands[0], rule.operands[1], rule.results[0]};
  const size_t weight = propagation.is_stored(values[operand]) ? operand : 2;
  if (values[weight].rank() != 2 || values[weight].numel() < kFewestElements) return std::nullopt;

  for (size_t split = 0; split < 2; ++split) {
    std::array<Axes, 3> axes;
    const Ints& moved = (axes[weight] = propagation.axes(values[weight]))[split];
    bool competes = !moved.empty();
    int64_t sent = 0;
    for (const size_t rows : {(weight + 1) % 3, (weight + 2) % 3}) {
      axes[rows] = propagation.axes(values[rows]);
      size_t freed = 0;  // from one dimension, as XLA would move those of several by gathering all
      int64_t elements = values[rows].numel();
      for (size_t dim = 0; dim < axes[rows].size(); ++dim) {
        Ints& own = axes[rows][dim];
        if (factors[rows][dim] == factors[weight][split]) {
          own = moved;
          elements /= product(pick(propagation.mesh()->shape, moved));  // an all-to-all
        } else {
          freed = std::max(freed,
                           std::erase_if(own, [&](int64_t axis) { return uses({moved}, axis); }));
        }
      }
      competes &= freed == moved.size();
      sent += elements;
    }
    if (competes && 2 * sent <= values[weight].numel()) return axes;
  }
  return std::nullopt;
}

}  // namespace podling::passes
