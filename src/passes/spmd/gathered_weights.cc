#include "passes/spmd/gathered_weights.h"

#include <algorithm>

#include "passes/nesting.h"

namespace podling::passes {
namespace {

// The rest is for the runtime, the code, and what the estimate misses.
constexpr double kUsableShare = 0.75;
constexpr int64_t kMemoryToPrefetched = 32;

struct Gather {
  const Instruction* product;
  int64_t bytes;
};

// Each waits for the latest product since which over `ahead` bytes are gathered, but never for the
// one just before, with which it should overlap.
std::map<const Instruction*, const Instruction*> pace(const std::vector<Gather>& gathers,
                                                      int64_t ahead) {
  std::map<const Instruction*, const Instruction*> awaited;
  size_t first = 0;
  int64_t bytes = 0;
  for (size_t i = 0; i < gathers.size(); ++i) {
    bytes += gathers[i].bytes;
    while (bytes > ahead && first + 1 < i) bytes -= gathers[first++].bytes;
    if (first > 0) awaited[gathers[i].product] = gathers[first - 1].product;
  }
  return awaited;
}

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

GatheredWeights plan_gathers(const Fragment& main, const Propagation& propagation,
                             const Target& target, bool may_keep) {
  std::vector<Gather> gathers;
  int64_t all_bytes = 0;
  std::map<int32_t, Axes> seen;
  std::map<int32_t, Axes> kept;
  int64_t bytes = 0;
  for (const Instruction& it : main.instructions) {
    const int operand = it.form() == Form::kDot ? propagation.weight_operand(it) : -1;
    if (operand < 0 || !propagation.is_stored(it.operands[operand])) continue;
    const auto transposes = [](const Instruction& from) { return from.form() == Form::kTranspose; };
    const Value weight = propagation.graph().before(it.operands[operand], transposes);
    // The axes that split the rows of the other operand cannot also split the weight.
    const Ints& factors = it.operation->rule.operands[1 - operand];
    Axes rows = propagation.pinned(it.operands[1 - operand]);
    for (size_t dim = 0; dim < rows.size(); ++dim) {
      if (factors[dim] >= it.results[0].rank()) rows[dim].clear();
    }
    Axes axes = propagation.axes(weight);
    for (Ints& own : axes) std::erase_if(own, [&](int64_t axis) { return uses(rows, axis); });
    if (axes == propagation.axes(weight)) continue;
    const int64_t size =
        weight.type.bytes() / product(Sharding{*propagation.mesh(), axes}.tile_counts());
    gathers.push_back({&it, size});
    if (seen.try_emplace(weight.id, axes).second) {
      all_bytes += size;
    } else if (seen[weight.id] == axes && kept.try_emplace(weight.id, axes).second) {
      bytes += size;
    }
  }
  if (gathers.empty()) return {};
  const auto room = static_cast<int64_t>(kUsableShare * static_cast<double>(target.memory_bytes)) -
                    peak_bytes(main, propagation);
  if (!may_keep || bytes > room) kept.clear();
  const bool waits =
      target.platform == Platform::kCuda && kept.empty() && all_bytes > room && !has_markers(main);
  if (!waits) return {std::move(kept), {}};
  return {{}, pace(gathers, target.memory_bytes / kMemoryToPrefetched)};
}

}  // namespace podling::passes
