#include "graph/recording/parts.h"

#include <algorithm>
#include <map>
#include <set>

#include "graph/program/undo.h"

namespace podling::graph {
namespace {

// It makes the parts from the last to the first, so that each knows what the later ones need.
class Cutter {
 public:
  Cutter(const Step& step, std::span<const size_t> live);
  Step part(std::span<const size_t> ops, bool is_only_part);

 private:
  // A slot that its part must give.
  struct Wanted {
    DataPtr data;
    bool is_held = false;  // by a tensor, after the step
    // For a version of a tensor that is written in place: the input that the tensor began as, if
    // any, and whether a failure undoes the writes.
    int32_t input = -1;
    bool is_undone = false;
  };

  Ref version_before(Ref slot, Ref limit) const;
  Wanted& want(Ref slot);
  Ref rename(Ref ref);
  void add_ops(std::span<const size_t> ops);
  void add_output(Ref slot, const Wanted& wanted);

  const Step& step_;
  Wiring wiring_;
  std::vector<bool> is_live_;           // by op
  std::vector<bool> follows_forward_;   // by slot
  std::vector<Step::CheckSite> sites_;  // by op
  std::map<Ref, Wanted> wanted_;
  std::set<Ref> used_later_;

  // Of the part that is being made.
  Step part_;
  Ref first_slot_ = 0;
  std::unordered_map<Ref, Ref> renamed_;
  std::vector<Ref> sources_;  // of its inputs
  std::set<Ref> aliased_;
  std::vector<Ref> failure_points_;
};

Cutter::Cutter(const Step& step, std::span<const size_t> live)
    : step_(step), wiring_(step), is_live_(step.ops.size()), sites_(step.ops.size()) {
  for (const size_t op : live) is_live_[op] = true;
  follows_forward_ = step.descendants(std::vector<bool>(step.inputs.size()),
                                      [&](size_t op) { return step.is_differentiated(op); });
  auto site = step.check_sites.begin();
  for (size_t op = 0; op < step.ops.size(); ++op) {
    if (!step.ops[op]->fragment.checks.empty()) sites_[op] = *site++;
  }
  for (const auto& [slot, alias, data, undo, value] : step.outputs) {
    wanted_[slot] = {data, true, alias, undo != Step::Undo()};
  }
}

// What the tensor that holds `slot` last held before the slot `limit`: a slot, an input or kNoRef.
Ref Cutter::version_before(Ref slot, Ref limit) const {
  if (step_.replaced.empty()) return kNoRef;
  while (slot >= limit || (slot >= 0 && !is_live_[wiring_.producer[slot]])) {
    slot = step_.replaced[slot];
  }
  return slot;
}

Cutter::Wanted& Cutter::want(Ref slot) {
  Wanted& wanted = wanted_[slot];
  if (wanted.data) return wanted;
  wanted.data = std::make_shared<Data>(wiring_.type(slot));
  if (!step_.group->partitioned()) wanted.data->place(nullptr);
  return wanted;
}

Ref Cutter::rename(Ref ref) {
  const auto [entry, is_new] = renamed_.try_emplace(ref, ~static_cast<Ref>(sources_.size()));
  if (!is_new) return entry->second;
  sources_.push_back(ref);
  if (ref < 0) {
    part_.inputs.push_back(step_.inputs[~ref]);
  } else {
    const Wanted& wanted = want(ref);
    part_.inputs.push_back({.data = wanted.data, .donatable = !wanted.is_held});
  }
  return entry->second;
}

void Cutter::add_ops(std::span<const size_t> ops) {
  const bool is_in_forward_pass = !step_.differentiated.empty() && step_.differentiated[0] < ops[0];
  const size_t exchange = first_exchange(step_);
  std::vector<Ref> operands;
  Ref next_slot = 0;
  for (const size_t op : ops) {
    // Should this part not run, it must be undone as far as the step would have been.
    bool is_differentiated = step_.is_differentiated(op) || (is_in_forward_pass && op == ops[0]);
    operands.clear();
    for (const Ref ref : wiring_.operands[op]) {
      operands.push_back(rename(ref));
      is_differentiated |= ref >= 0 && ref < first_slot_ && follows_forward_[ref];
    }
    if (is_differentiated) part_.differentiated.push_back(part_.ops.size());
    const hlo::Fragment& fragment = step_.ops[op]->fragment;
    const Ref first = wiring_.first_slot[op];
    if (!fragment.checks.empty() || (op == exchange && !step_.differentiated.empty())) {
      failure_points_.push_back(first);
    }
    part_.positions.push_back(step_.position(op));
    part_.append(step_.ops[op], operands, step_.origin(op));
    if (!fragment.checks.empty()) part_.check_sites.back() = sites_[op];
    for (Ref i = 0; i < std::ssize(fragment.results); ++i) renamed_[first + i] = next_slot++;
  }
  part_.positions.push_back(step_.position(ops.back() + 1));
  part_.replaced.resize(next_slot, kNoRef);
}

// As Tape::take does it: the last version of a tensor takes over the memory of the first.
void Cutter::add_output(Ref slot, const Wanted& wanted) {
  Step::Output output{renamed_[slot], -1, wanted.data};
  if (wanted.input >= 0 || wanted.is_undone) {
    Ref first = version_before(slot, first_slot_);
    if (first < 0 || aliased_.contains(first)) first = wanted.input >= 0 ? ~wanted.input : kNoRef;
    if (first != kNoRef && aliased_.insert(first).second) {
      output.alias = ~rename(first);
      if (first >= 0) {
        Wanted& earlier = want(first);
        earlier.input = std::max(earlier.input, wanted.input);
        earlier.is_undone |= wanted.is_undone;
      }
    }
  }
  if (wanted.is_undone) {
    const auto after = std::ranges::upper_bound(failure_points_, slot);
    const Ref earlier =
        after == failure_points_.begin() ? kNoRef : version_before(slot, *std::prev(after));
    output.undo = {earlier >= first_slot_ ? renamed_[earlier] : kNoRef, output.alias >= 0};
  }
  part_.outputs.push_back(std::move(output));
}

Step Cutter::part(std::span<const size_t> ops, bool is_only_part) {
  part_ = {.group = step_.group,
           .epoch = step_.epoch,
           .trains = step_.trains,
           .is_peek = step_.is_peek,
           .writers = step_.writers};
  first_slot_ = wiring_.first_slot[ops[0]];
  renamed_.clear();
  sources_.clear();
  aliased_.clear();
  failure_points_.clear();
  if (is_only_part) {
    // Its program is the step's own, which other ranks may run, so the inputs keep their order.
    std::set<Ref, std::greater<>> used;
    for (const size_t op : ops)
      used.insert(wiring_.operands[op].begin(), wiring_.operands[op].end());
    for (const Step::Output& output : step_.outputs) {
      if (output.alias >= 0) used.insert(~output.alias);
    }
    std::for_each(used.upper_bound(0), used.end(), [&](Ref ref) { rename(ref); });
  }
  add_ops(ops);

  while (!wanted_.empty() && wanted_.rbegin()->first >= first_slot_) {
    const auto last = wanted_.extract(std::prev(wanted_.end()));
    add_output(last.key(), last.mapped());
  }
  std::ranges::reverse(part_.outputs);

  for (const auto& [ref, own] : renamed_) {
    if (own < 0) continue;
    const auto earlier = renamed_.find(version_before(ref, ref));
    if (earlier != renamed_.end()) part_.replaced[own] = earlier->second;
  }
  for (size_t i = 0; i < sources_.size(); ++i) {
    const bool is_last_use = used_later_.insert(sources_[i]).second;
    part_.inputs[i].donatable &= is_last_use && aliased_.contains(sources_[i]);
  }
  return std::move(part_);
}

}  // namespace

std::vector<size_t> live_ops(const Step& step, bool of_collectives) {
  const Wiring wiring(step);
  std::vector<bool> is_live(step.ops.size());
  const auto need = [&](Ref ref) {
    if (ref >= 0) is_live[wiring.producer[ref]] = true;
  };
  for (const Step::Output& output : step.outputs) {
    if (of_collectives) break;
    need(output.slot);
    need(output.undo.earlier);
  }
  std::vector<size_t> ops;
  for (size_t op = step.ops.size(); op-- > 0;) {
    const hlo::Fragment& fragment = step.ops[op]->fragment;
    if (is_live[op] || fragment.communicates || (!of_collectives && !fragment.checks.empty())) {
      std::ranges::for_each(wiring.operands[op], need);
      ops.push_back(op);
    }
  }
  std::ranges::reverse(ops);
  return ops;
}

std::vector<Step> parts_of(const Step& step, std::span<const size_t> cuts) {
  const std::vector<size_t> live = live_ops(step);
  Cutter cutter(step, live);
  std::vector<Step> parts;
  auto end = live.end();
  for (size_t i = cuts.size() + 1; i-- > 0;) {
    const auto begin = i == 0 ? live.begin() : std::ranges::lower_bound(live, cuts[i - 1]);
    if (begin != end) parts.push_back(cutter.part({begin, end}, cuts.empty()));
    end = begin;
  }
  std::ranges::reverse(parts);
  return parts;
}

std::vector<Step> independent_parts(const Step& step) {
  std::vector<Step> parts;
  for (const std::vector<Step::Output>& outputs : step.unconnected_outputs()) {
    Step& part = parts.emplace_back(step.ancestors(outputs));
    for (Step::Output& output : part.outputs) {
      if (output.alias < 0) continue;
      part.inputs.push_back(step.inputs[output.alias]);
      output.alias = static_cast<int32_t>(part.inputs.size() - 1);
    }
    for (Step::Input& input : part.inputs) input.donatable = false;  // another part may read it
    part.epoch = step.epoch;
    part.writers = step.writers;
  }
  return parts;
}

}  // namespace podling::graph
