#include "passes/offloading.h"

#include <algorithm>
#include <map>

#include "hlo/ops/ops.h"
#include "hlo/ops/placement.h"
#include "passes/nesting.h"
#include "passes/rewriter.h"

namespace podling::passes {
namespace {

// So many products may overlap with a move to the host.
constexpr int kOverlapped = 4;

bool asks_for(const Instruction* it, Memory memory) {
  const Memory* own = it != nullptr ? it->detail<Memory>() : nullptr;
  return own != nullptr && *own == memory;
}

bool multiplies(const Instruction& it) { return it.operation->flops > 0; }

// Left to itself, XLA sends values late and fetches them early, or cancels the two moves.
Value after(const Value& x, Values awaited) {
  awaited.insert(awaited.begin(), x);
  return optimization_barrier(awaited)[0];
}

// By id, the last product that each value follows from.
std::vector<const Instruction*> last_products(const Fragment& main) {
  std::vector<const Instruction*> products(main.id_count);
  for (const Instruction& it : main.instructions) {
    const Instruction* last = multiplies(it) ? &it : nullptr;
    for (const Value& x : it.operands) last = std::max(last, products[x.id], std::less());
    for (const Value& result : it.results) products[result.id] = last;
  }
  return products;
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
  const bool is_flat = !has_markers(main);  // nothing can wait for a part of a loop's body
  Values latest;                            // product
  int products = 0;
  std::map<int, Values> sent;  // by the product that waits for them
  Rewriter rewriter(main);
  for (const Instruction& it : main.instructions) {
    Values operands = rewriter.begin(it);
    if (!is_request(it)) {
      const bool counts = is_flat && multiplies(it);
      if (counts && sent.contains(++products)) operands[0] = after(operands[0], sent[products]);
      rewriter.keep(it, operands);
      if (counts) latest = {rewriter[it.results[0]]};
    } else if (is_on_host(it.results[0])) {
      rewriter.replace(it, {place(operands[0], Memory::kHost)});
      sent[products + kOverlapped + 1].push_back(rewriter[it.results[0]]);
      has_moved = true;
    } else {
      const bool moves = is_on_host(it.operands[0]);
      rewriter.replace(it,
                       {moves ? place(after(operands[0], latest), Memory::kDevice) : operands[0]});
    }
  }
  main = rewriter.finish();
  return has_moved;
}

void offload_boundary(Module& module) {
  Fragment& main = module.main;
  if (module.results_on_host.empty() &&
      std::ranges::none_of(module.parameters, &Module::Parameter::on_host)) {
    return;
  }
  const std::vector<const Instruction*> products = last_products(main);
  std::vector<bool> needs_host(main.id_count);
  std::map<const Instruction*, Values> fetched;  // by the last product behind their next values
  for (const Value& x : parameters_of(main)) {
    const auto [alias, sharding, on_host] = module.parameters[x.id];
    needs_host[x.id] = on_host;
    if (on_host) fetched[alias < 0 ? nullptr : products[main.result_ids[alias]]].push_back(x);
  }

  Rewriter rewriter(main);
  std::vector<const Instruction*> later;
  std::map<const Instruction*, Value> gradients;  // what those take of each product
  for (const Instruction& it : main.instructions) {
    if (std::ranges::none_of(it.operands,
                             [&](const Value& x) -> bool { return needs_host[x.id]; })) {
      rewriter.keep(it, rewriter.begin(it));
      continue;
    }
    later.push_back(&it);
    for (const Value& x : it.results) needs_host[x.id] = true;
    for (const Value& x : it.operands) {
      if (!needs_host[x.id] && products[x.id] != nullptr) gradients.try_emplace(products[x.id], x);
    }
  }
  // An optimizer's state waits for its gradient, which passes the barrier too, or XLA drops it.
  for (const auto& [product, state] : fetched) {
    if (const auto gradient = gradients.find(product); gradient != gradients.end()) {
      Values old = state;
      old.push_back(gradient->second);
      Values held = old;
      for (Value& x : held) x = rewriter[x];
      held = optimization_barrier(held);
      for (size_t i = 0; i < old.size(); ++i) rewriter[old[i]] = held[i];
    }
    for (const Value& x : state) rewriter[x] = place(rewriter[x], Memory::kDevice);
  }
  for (const Instruction* it : later) rewriter.keep(*it, rewriter.begin(*it));

  Values results = rewriter.results();
  for (const size_t i : module.results_on_host) results[i] = place(results[i], Memory::kHost);
  main = Builder::current().finish(results);
}

}  // namespace podling::passes
