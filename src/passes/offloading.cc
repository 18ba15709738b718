#include "passes/offloading.h"

#include <algorithm>

#include "hlo/ops/placement.h"
#include "passes/rewriter.h"

namespace podling::passes {
namespace {

bool asks_for(const Instruction* it, Memory memory) {
  const Memory* own = it != nullptr ? it->detail<Memory>() : nullptr;
  return own != nullptr && *own == memory;
}

}  // namespace

bool offload(Fragment& main, const Target& target, const Options& options) {
  const auto is_request = [](const Instruction& it) { return it.detail<Memory>() != nullptr; };
  if (std::ranges::none_of(main.instructions, is_request)) return false;
  const DefUse graph(main);
  const bool has_host_memory =
      options.allows_kernels && !target.interpreted &&
      (target.platform == Platform::kTpu || target.platform == Platform::kCuda);
  const auto is_on_host = [&](const Value& x) {
    const auto fetches = [](const Instruction* user) { return asks_for(user, Memory::kDevice); };
    return has_host_memory && asks_for(graph.definition[x.id], Memory::kHost) &&
           !graph.is_result[x.id] && std::ranges::all_of(graph.users[x.id], fetches);
  };
  bool has_moved = false;
  Rewriter rewriter(main);
  for (const Instruction& it : main.instructions) {
    const Values operands = rewriter.begin(it);
    if (!is_request(it)) {
      rewriter.keep(it, operands);
      continue;
    }
    const bool moves = is_on_host(it.results[0]) || is_on_host(it.operands[0]);
    has_moved |= moves;
    rewriter.replace(it, {moves ? place(operands[0], *it.detail<Memory>()) : operands[0]});
  }
  main = rewriter.finish();
  return has_moved;
}

}  // namespace podling::passes
