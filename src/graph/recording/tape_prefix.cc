// The methods of Tape that cut it at an op that was recorded earlier.
#include <algorithm>

#include "graph/recording/tape.h"

namespace podling::graph {

// Only the inputs that the remaining ops read stay, so that their program is the same whatever
// had followed them.
void Tape::truncate(size_t ops, size_t code, Ref slots) {
  step_.ops.resize(ops);
  step_.code.resize(code);
  step_.origins.resize(std::min(ops, step_.origins.size()));
  std::erase_if(step_.differentiated, [&](size_t op) { return op >= ops; });
  std::erase_if(step_.check_sites, [&](const Step::CheckSite& it) { return it.position >= ops; });
  step_.communicates =
      std::ranges::any_of(step_.ops, [](const OpPtr& op) { return op->fragment.communicates; });

  const Ref inputs = step_.code.empty() ? 0 : std::max(0, -std::ranges::min(step_.code));
  step_.inputs.resize(inputs);
  input_values_.resize(inputs);
  step_.replaced.resize(slots);
  std::ranges::replace_if(step_.replaced, [&](Ref ref) { return ref < -inputs; }, kNoRef);
  slot_values_.resize(slots);
  for (const ValuePtr& value : slot_values_) {
    if (value && value->replaces >= inputs) value->replaces = -1;
  }
}

Step Tape::take_prefix(size_t count) {
  const Step whole = step_;
  const Wiring wiring(whole);
  const Ref first = wiring.first_slot[count];
  const std::vector<ValuePtr> later(slot_values_.begin() + first, slot_values_.end());
  // What a later slot's tensor held before, if a failure could put that back.
  const auto earlier_version = [&](Ref slot) {
    const ValuePtr& value = later[slot - first];
    const bool replaces_input = value && value->replaces >= 0 && whole.replaced[slot] == kNoRef;
    return replaces_input ? ~value->replaces : whole.replaced[slot];
  };

  // What the later ops need of the prefix is held, and so becomes an output. Null for scalars.
  std::map<Ref, ValuePtr> needed;
  const auto need = [&](Ref ref) {
    if (ref != kNoRef && ref < first) needed[ref] = hold(ref);
  };
  size_t code = whole.code.size();
  for (size_t op = count; op < size(); ++op) {
    std::ranges::for_each(wiring.operands[op], need);
    code -= 1 + wiring.operands[op].size();
  }
  std::vector<Ref> versions;
  for (Ref slot = first; slot < first + std::ssize(later); ++slot) {
    need(versions.emplace_back(earlier_version(slot)));
  }
  std::optional<Draw> draw = last_draw_;
  if (draw) std::ranges::for_each(draw->refs, need);

  const size_t taken_ops = taken_ops_ + count;
  truncate(count, code, first);
  Step prefix = take_all(/*keep_pins=*/true);
  first_epoch_ = prefix.epoch;
  taken_ops_ = taken_ops;
  step_.trains = whole.trains;
  step_.writers = whole.writers;
  if (!prefix.differentiated.empty()) note_differentiated();

  std::map<Ref, Ref> inputs;
  const auto rename = [&](Ref ref) {
    if (ref >= first) return ref - first;
    if (const auto known = inputs.find(ref); known != inputs.end()) return known->second;
    const ValuePtr& value = needed.at(ref);
    if (!value) return inputs[ref] = input(whole.inputs[~ref].scalar);
    value->overwritten = true;  // which is no reason for an early cut
    return inputs[ref] = add_input(value);
  };
  std::vector<int32_t> replaced_inputs;  // by slot
  for (size_t op = count; op < whole.ops.size(); ++op) {
    if (whole.is_differentiated(op)) note_differentiated();
    std::vector<Ref> operands;
    std::ranges::transform(wiring.operands[op], std::back_inserter(operands), rename);
    origin_ = whole.origin(op);
    for (Ref slot = append(whole.ops[op], operands); slot < std::ssize(slot_types_); ++slot) {
      const Ref version = versions[slot] == kNoRef ? kNoRef : rename(versions[slot]);
      if (whole.replaced[first + slot] != kNoRef) step_.replaced[slot] = version;
      replaced_inputs.push_back(version == kNoRef ? -1
                                : version < 0     ? ~version
                                                  : replaced_inputs[version]);
      if (const ValuePtr& value = slot_values_[slot] = later[slot]) {
        value->epoch = epoch_;
        value->ref = slot;
        value->replaces = replaced_inputs.back();
      }
    }
  }
  for (size_t i = 0; i < step_.check_sites.size(); ++i) {
    step_.check_sites[i].thread = whole.check_sites[prefix.check_sites.size() + i].thread;
  }
  if (draw) std::ranges::transform(draw->refs, draw->refs.begin(), rename);
  last_draw_ = draw;
  return prefix;
}

}  // namespace podling::graph
