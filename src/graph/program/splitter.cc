#include "graph/program/splitter.h"

#include <algorithm>
#include <set>

#include "graph/recording/draws.h"
#include "graph/recording/parts.h"

namespace podling::graph {
namespace {

constexpr size_t kMostSteps = 1024;
// A shorter program compiles in seconds.
constexpr size_t kManyInstructions = 20'000;
constexpr size_t kFewestUses = 4;  // of each part's program, on average

// The ops at which a stretch begins or has ended, as far as they lie between `first` and `last`.
void add_cuts(const Stretches& stretches, std::span<const size_t> ops, size_t first, size_t last,
              std::set<size_t>& cuts) {
  const auto add = [&](size_t cut) {
    if (first <= cut && cut <= last) cuts.insert(cut);
  };
  for (const auto [begin, end] : stretches) {
    if (begin > 0) add(ops[begin]);
    if (end < ops.size()) add(ops[end - 1] + 1);
  }
}

// One program could fuse or free what the parts hand on, so a device must have room to spare.
bool has_room(const Step& step, std::vector<Step>& parts) {
  int64_t inputs = 0;
  int64_t handed_on = 0;
  for (const Step::Input& input : step.inputs) inputs += input.type().bytes();
  const auto new_bytes = [](const Step& it) {
    int64_t bytes = 0;
    for (const Step::Output& output : it.outputs) {
      if (output.alias < 0) bytes += output.data->type.bytes();
    }
    return bytes;
  };
  for (const Step& part : parts) handed_on += new_bytes(part);
  handed_on -= new_bytes(step);
  if (handed_on <= kSpareBytes) return true;
  // Else the next step's first part would get its results while this one's are still there.
  parts.back().runs_alone = true;
  const DeviceGroup& group = *step.group;
  const int64_t devices = group.partitioned() ? std::ssize(group.client().global_devices()) : 1;
  return inputs + 2 * handed_on <= devices * group.target().memory_bytes;
}

// Drawing a large model's weights takes a long program, or a few short ones many times.
std::vector<Step> repeated_parts(const Step& step, std::span<const size_t> live) {
  size_t instructions = 0;
  for (const size_t op : live) instructions += step.ops[op]->fragment.instructions.size();
  int64_t overwritten = 0;
  for (const Step::Output& it : step.outputs)
    overwritten += it.alias < 0 ? 0 : it.data->type.bytes();
  if (instructions < kManyInstructions || overwritten > kSpareBytes || step.trains ||
      step.is_peek || step.communicates || !step.differentiated.empty() ||
      !step.check_sites.empty()) {
    return {};
  }
  std::vector<Step> parts = independent_parts(with_own_counters(step));
  std::set<uint64_t> programs;
  for (const Step& part : parts) programs.insert(HashWords()(part.code));
  return parts.size() >= kFewestUses * programs.size() ? std::move(parts) : std::vector<Step>();
}

}  // namespace

Splitter::Splitter() : forms_(kMostSteps) {}

std::vector<Step> Splitter::split(const Step& step) {
  const std::vector<size_t> live = live_ops(step);
  if (std::vector<Step> parts = repeated_parts(step, live); !parts.empty()) return parts;
  Outline outline(step, live);
  const uint64_t live_digest = outline.digest;
  std::set<size_t> cuts;
  if (step.communicates) {
    // All collectives stay in one program, as they do on the other replicas.
    const std::vector<size_t> ancestors = live_ops(step, /*of_collectives=*/true);
    const size_t first = *std::ranges::find_if(
        ancestors, [&](size_t op) { return step.ops[op]->fragment.communicates; });
    add_cuts(histories_[kUpToCollectives].find({step, ancestors}), ancestors, 0, first, cuts);
    add_cuts(histories_[kWithCollectives].find(std::move(outline)), live, ancestors.back() + 1,
             SIZE_MAX, cuts);
  } else {
    add_cuts(histories_[kAlone].find(std::move(outline)), live, 0, SIZE_MAX, cuts);
  }
  if (cuts.empty() &&
      (live.size() == step.ops.size() || !has_varying_dead_ops(step, live_digest))) {
    return {};
  }
  std::vector<Step> parts = parts_of(step, std::vector(cuts.begin(), cuts.end()));
  if (parts.empty() || !has_room(step, parts)) return {};
  parts.back().runs_alone |= step.runs_alone;
  note_program(0);  // the next to be compiled is not this step's
  return parts;
}

// Such as a metric that one replica has read and dropped, which leaves its ops on the tape.
bool Splitter::has_varying_dead_ops(const Step& step, uint64_t live_digest) {
  const auto forms = forms_.find_or_make(live_digest, [] { return std::make_shared<Forms>(); });
  const std::pair<uint64_t, size_t> form(HashWords()(step.code), step.ops.size());
  auto& whole = forms->whole;
  if (std::ranges::find(whole, form) != whole.end()) return false;
  const size_t of_its_length = std::ranges::count(whole, form.second, &decltype(form)::second);
  if ((of_its_length >= kFormsOfOneLength || whole.size() >= kFormsOfAnyLength) &&
      !forms->streak.is_steady(form.first)) {
    return true;
  }
  whole.push_back(form);
  return false;
}

void Splitter::note_program(uint64_t number) {
  for (StretchHistory& history : histories_) history.note_program(number);
}

void Splitter::note_reuse(uint64_t program) {
  for (StretchHistory& history : histories_) history.note_reuse(program);
}

}  // namespace podling::graph
