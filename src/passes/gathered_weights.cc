#include "passes/gathered_weights.h"

#include <algorithm>

namespace podling::passes {
namespace {

// The rest is for the runtime, the code, and what the estimate misses.
constexpr double kUsableShare = 0.75;

// As if the instructions ran one by one, with no fusion but that of broadcasts.
int64_t peak_bytes(const Fragment& main, const Propagation& propagation) {
  const DefUse& graph = propagation.graph();
  const auto bytes = [&](const Value& x) -> int64_t {
    const Instruction* it = graph.definition[x.id];
    const bool is_free =
        it != nullptr && (it->form() == Form::kBroadcast || it->form() == Form::kIota);
    return is_free ? 0 : Type{x.dtype(), propagation.local_shape(x)}.bytes();
  };
  int64_t live = 0;
  for (const Value& parameter : parameters_of(main)) live += bytes(parameter);
  int64_t peak = live;
  std::vector<size_t> uses(main.id_count);
  for (const Instruction& it : main.instructions) {
    for (const Value& result : it.results) live += bytes(result);
    peak = std::max(peak, live);
    for (const Value& x : it.operands) {
      if (++uses[x.id] == graph.users[x.id].size() && !graph.is_result[x.id]) live -= bytes(x);
    }
  }
  return peak;
}

}  // namespace

std::map<int32_t, Axes> weights_to_keep(const Fragment& main, const Propagation& propagation,
                                        const Target& target) {
  std::map<int32_t, Axes> seen;
  std::map<int32_t, Axes> kept;
  int64_t bytes = 0;
  for (const Instruction& it : main.instructions) {
    const int operand = it.form() == Form::kDot ? propagation.weight_operand(it) : -1;
    if (operand < 0 || !propagation.is_stored(it.operands[operand])) continue;
    Value weight = it.operands[operand];
    for (const Instruction* from = propagation.graph().definition[weight.id];
         from != nullptr && from->form() == Form::kTranspose;
         from = propagation.graph().definition[weight.id]) {
      weight = from->operands[0];
    }
    // The axes that split the rows of the other operand cannot also split the weight.
    const Ints& factors = it.operation->rule.operands[1 - operand];
    Axes rows = propagation.pinned(it.operands[1 - operand]);
    for (size_t dim = 0; dim < rows.size(); ++dim) {
      if (factors[dim] >= it.results[0].rank()) rows[dim].clear();
    }
    Axes axes = propagation.axes(weight);
    for (Ints& own : axes) std::erase_if(own, [&](int64_t axis) { return uses(rows, axis); });
    if (axes == propagation.axes(weight) || seen.try_emplace(weight.id, axes).second) continue;
    if (seen[weight.id] == axes && kept.try_emplace(weight.id, axes).second) {
      bytes += weight.type.bytes() / product(Sharding{*propagation.mesh(), axes}.tile_counts());
    }
  }
  const auto room = static_cast<int64_t>(kUsableShare * static_cast<double>(target.memory_bytes));
  if (!kept.empty() && peak_bytes(main, propagation) + bytes > room) kept.clear();
  return kept;
}

}  // namespace podling::passes
