#include "graph/recording/step.h"

#include <algorithm>
#include <numeric>

#include "graph/cache.h"
#include "hlo/ops/collective.h"

namespace podling::graph {

const std::shared_ptr<const void>& this_thread() {
  thread_local const std::shared_ptr<const void> token = std::make_shared<char>();
  return token;
}

void Step::append(const OpPtr& op, std::span<const Ref> operands, Origin origin) {
  if (origin != Origin()) {
    origins.resize(ops.size());
    origins.push_back(origin);
  }
  if (!op->fragment.checks.empty()) check_sites.push_back({ops.size(), this_thread()});
  ops.push_back(op);
  code.push_back(op->id);
  code.insert(code.end(), operands.begin(), operands.end());
  communicates |= op->fragment.communicates;
}

Step::Replayed Step::replay(const hlo::Values& input_values,
                            const std::function<void(size_t, Replayed&)>& after_op) const {
  Replayed replayed{input_values};
  hlo::Values& slots = replayed.slots;
  std::optional<hlo::Value>& token = replayed.token;
  for_each_op([&](size_t index, const hlo::Fragment& op, std::span<const Ref> refs, Ref first) {
    hlo::Values operands;
    for (const Ref ref : refs) operands.push_back(replayed[ref]);
    // Each collective waits for the one before, so that replicas whose programs differ in other
    // ways still run all of them, and in one order.
    if (op.communicates && token) wait_for_token(*token, operands);
    hlo::Builder& builder = hlo::Builder::current();
    if (const auto [stack, scope] = origin(index); stack != 0 || scope != 0) {
      const std::string name = scope != 0 ? scope_name(scope) + "/" + ops[index]->name : "";
      builder.set_location(std::make_shared<const hlo::Location>(hlo::Location{name, stack}));
    }
    for (hlo::Value& result : builder.paste(op, operands)) slots.push_back(std::move(result));
    builder.set_location(nullptr);
    if (op.communicates) token = token_of(std::span(slots).subspan(first));
    if (after_op) after_op(index, replayed);
  });
  return replayed;
}

Step Step::ancestors(std::vector<Output> wanted) const {
  const Wiring wiring(*this);
  std::vector<bool> needed(ops.size());
  for (const Output& output : wanted) needed[wiring.producer.at(output.slot)] = true;
  for (size_t index = ops.size(); index-- > 0;) {
    for (const Ref ref : wiring.operands[index]) {
      if (needed[index] && ref >= 0) needed[wiring.producer[ref]] = true;
    }
  }

  Step part{.outputs = std::move(wanted), .group = group};
  std::unordered_map<Ref, Ref> renamed;
  Ref next_slot = 0;
  auto next_site = check_sites.begin();
  for_each_op([&](size_t index, const hlo::Fragment& op, std::span<const Ref> refs, Ref first) {
    const CheckSite* site = op.checks.empty() ? nullptr : &*next_site++;
    if (!needed[index]) return;
    std::vector<Ref> own;
    for (const Ref ref : refs) {
      const auto [entry, is_new] = renamed.try_emplace(ref, ~static_cast<Ref>(part.inputs.size()));
      if (is_new) part.inputs.push_back(inputs[~ref]);
      own.push_back(entry->second);
    }
    part.append(ops[index], own, origin(index));
    if (site != nullptr) part.check_sites.back() = *site;
    for (Ref i = 0; i < std::ssize(op.results); ++i) renamed[first + i] = next_slot++;
  });
  for (Output& output : part.outputs) output.slot = renamed[output.slot];
  std::ranges::sort(part.outputs, {}, &Output::slot);
  return part;
}

std::vector<bool> Step::descendants(const std::vector<bool>& of_inputs,
                                    const std::function<bool(size_t)>& is_chosen) const {
  std::vector<bool> slots;
  for_each_op([&](size_t index, const hlo::Fragment& op, std::span<const Ref> refs, Ref first) {
    const auto follows = [&](Ref ref) -> bool { return ref < 0 ? of_inputs[~ref] : slots[ref]; };
    slots.resize(first + op.results.size(), is_chosen(index) || std::ranges::any_of(refs, follows));
  });
  return slots;
}

Fingerprint Step::fingerprint() const {
  std::vector<uint64_t> collectives;
  for (const OpPtr& op : ops) {
    if (op->fragment.communicates) collectives.push_back(op->hash);
  }
  return {HashWords()(collectives), HashWords()(ancestry())};
}

std::vector<uint64_t> Step::ancestry() const {
  std::vector<uint64_t> slots;
  std::vector<uint64_t> digests;
  std::vector<uint64_t> words;
  for_each_op([&](size_t index, const hlo::Fragment& op, std::span<const Ref> refs, Ref /*first*/) {
    // Its code holds the types of the inputs.
    words = {ops[index]->hash};
    for (const Ref ref : refs) words.push_back(ref < 0 ? 0 : slots[ref]);
    const uint64_t digest = HashWords()(words);
    for (size_t i = 0; i < op.results.size(); ++i) slots.push_back(digest + i);
    if (op.communicates) digests.push_back(digest);
  });
  return digests;
}

std::vector<std::vector<Step::Output>> Step::unconnected_outputs() const {
  std::vector<size_t> parent(ops.size());
  std::iota(parent.begin(), parent.end(), 0);
  const auto root = [&](size_t op) {
    while (parent[op] != op) op = parent[op] = parent[parent[op]];
    return op;
  };
  const Wiring wiring(*this);
  for (size_t op = 0; op < ops.size(); ++op) {
    for (const Ref ref : wiring.operands[op]) {
      if (ref < 0) continue;
      const size_t a = root(op);
      const size_t b = root(wiring.producer[ref]);
      parent[std::max(a, b)] = std::min(a, b);
    }
  }
  std::vector<std::vector<Output>> groups(ops.size());
  for (const Output& output : outputs) groups[root(wiring.producer[output.slot])].push_back(output);
  std::erase_if(groups, [](const auto& it) { return it.empty(); });
  return groups;
}

Wiring::Wiring(const Step& step) : step(step) {
  step.for_each_op([&](size_t i, const hlo::Fragment& op, std::span<const Ref> refs, Ref first) {
    producer.resize(first + op.results.size(), i);
    operands.push_back(refs);
    first_slot.push_back(first);
  });
  first_slot.push_back(static_cast<Ref>(producer.size()));
}

hlo::Type Wiring::type(Ref ref) const {
  if (ref < 0) return step.inputs.at(~ref).type();
  const size_t op = producer.at(ref);
  return step.ops[op]->fragment.results[ref - first_slot[op]];
}

}  // namespace podling::graph
