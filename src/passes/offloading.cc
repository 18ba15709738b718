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
  const bool has_host_memory = options.allows_kernels && target.has_host_memory();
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

void offload_boundary(Module& module) {
  if (module.results_on_host.empty() &&
      std::ranges::none_of(module.parameters, &Module::Parameter::on_host)) {
    return;
  }
  Fragment& main = module.main;
  Rewriter rewriter(main);
  for (const Value& x : parameters_of(main)) {
    if (module.parameters[x.id].on_host) rewriter[x] = place(rewriter[x], Memory::kDevice);
  }
  for (const Instruction& it : main.instructions) rewriter.keep(it, rewriter.begin(it));
  Values results;
  for (size_t i = 0; i < main.results.size(); ++i) {
    const Value& x = rewriter[{main.result_ids[i], main.results[i]}];
    results.push_back(module.results_on_host.contains(i) ? place(x, Memory::kHost) : x);
  }
  main = Builder::current().finish(results);
}

}  // namespace podling::passes
