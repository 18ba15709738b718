#include "graph/program/stretches.h"

#include <algorithm>
#include <ranges>

namespace podling::graph {
namespace {

constexpr size_t kMostRecent = 128;
constexpr size_t kMostKnown = 128;
constexpr size_t kMostDigests = 1 << 16;
constexpr int kSteadyStreak = 1000;
// In ops, as a guess at the time to compile. A stretch that costs less is not worth a launch.
constexpr size_t kProductCost = 8;
constexpr size_t kLeastCost = 32;
// A search begins with so many equal ops, and tries so many places for them.
constexpr size_t kSeedOps = 4;
constexpr size_t kMostPlaces = 256;

bool is_product(const hlo::Instruction& it) {
  return it.operation->flops > 0 || it.form() == hlo::Form::kComposite;
}

size_t ops_in(const Outline& outline, Stretch stretch) {
  return outline.ops[stretch.end] - outline.ops[stretch.begin];
}

size_t products_in(const Outline& outline, Stretch stretch) {
  return outline.products[stretch.end] - outline.products[stretch.begin];
}

size_t cost_of(const Outline& outline, Stretch stretch) {
  return ops_in(outline, stretch) + kProductCost * products_in(outline, stretch);
}

// The products tell the model from the rest. An optimizer has many ops, but where the model itself
// varies, cutting the optimizer off would save little.
size_t weight_of(const Outline& outline, Stretch stretch) {
  return outline.products.back() > 0 ? products_in(outline, stretch) : ops_in(outline, stretch);
}

size_t weight_of(const Outline& outline) { return weight_of(outline, {0, outline.size()}); }

bool is_most(size_t part, size_t whole) { return 4 * part >= 3 * whole; }

// Those that are worth a program, if they are most of this step and of one with `other_weight`.
Stretches if_most(const Outline& outline, Stretches stretches, size_t other_weight = 0) {
  std::erase_if(stretches, [&](Stretch it) { return cost_of(outline, it) < kLeastCost; });
  size_t weight = 0;
  for (const Stretch it : stretches) weight += weight_of(outline, it);
  return is_most(weight, std::max(weight_of(outline), other_weight)) ? stretches : Stretches();
}

Stretches intersection(const Stretches& a, const Stretches& b) {
  Stretches both;
  for (auto i = a.begin(), j = b.begin(); i != a.end() && j != b.end();
       ++(i->end < j->end ? i : j)) {
    const Stretch overlap{std::max(i->begin, j->begin), std::min(i->end, j->end)};
    if (overlap.begin < overlap.end) both.push_back(overlap);
  }
  return both;
}

// The longest stretches of `ids` that `other` has anywhere, taken from left to right.
Stretches shared_stretches(std::span<const int64_t> ids, std::span<const int64_t> other) {
  std::unordered_map<size_t, std::vector<size_t>> seeds;
  for (size_t i = 0; i + kSeedOps <= other.size(); ++i) {
    seeds[HashWords()(other.subspan(i, kSeedOps))].push_back(i);
  }
  Stretches shared;
  for (size_t i = 0; i + kSeedOps <= ids.size();) {
    const auto rest = ids.subspan(i);
    size_t length = 0;
    for (const size_t place :
         seeds[HashWords()(rest.first(kSeedOps))] | std::views::take(kMostPlaces)) {
      const auto end = std::ranges::mismatch(rest, other.subspan(place)).in1;
      length = std::max<size_t>(length, end - rest.begin());
    }
    if (length > 0) shared.push_back({i, i + length});
    i += std::max<size_t>(length, 1);
  }
  return shared;
}

}  // namespace

bool Streak::is_steady(uint64_t digest) {
  length_ = std::exchange(digest_, digest) == digest ? std::min(length_ + 1, kSteadyStreak) : 1;
  return length_ == kSteadyStreak;
}

Outline::Outline(const Step& step, std::span<const size_t> chosen) : ops{0}, products{0} {
  const Op* last = nullptr;
  for (const size_t index : chosen) {
    const Op* op = step.ops[index].get();
    if (std::exchange(last, op) != op) {
      ids.push_back(op->id);
      names.push_back(static_cast<uint32_t>(std::hash<std::string>()(op->name)));
      ops.push_back(ops.back());
      products.push_back(products.back());
    }
    ids.back() += int64_t{1} << 32;
    ++ops.back();
    if (std::ranges::any_of(op->fragment.instructions, is_product)) ++products.back();
  }
  digest = HashWords()(ids);
}

StretchHistory::StretchHistory() : whole_(kMostDigests), varying_ops_(kMostDigests) {}

Stretches StretchHistory::find(Outline outline) {
  awaits_program_ = false;
  if (cost_of(outline, {0, outline.size()}) < kLeastCost) return {};
  const uint64_t digest = outline.digest;
  const auto earlier = std::ranges::find(recent_, digest, &Outline::digest);
  if (earlier != recent_.end()) earlier->is_reused = true;
  if (whole_.find(digest)) return {};

  Stretches stretches = recall(outline);
  if (stretches.empty()) {
    stretches = compare_by_position(outline);
    if (stretches.empty()) stretches = compare_by_search(outline);
    learn(outline, stretches);
  }
  const bool is_one_stretch =
      !stretches.empty() && stretches[0].end - stretches[0].begin == outline.size();
  for (Stretch& it : stretches) it = {outline.ops[it.begin], outline.ops[it.end]};
  if (earlier == recent_.end() && !is_one_stretch) {
    if (recent_.size() == kMostRecent) recent_.pop_back();
    recent_.push_front(std::move(outline));
    awaits_program_ = stretches.empty();
  }
  if (!stretches.empty() && !is_one_stretch && !known_.front().streak.is_steady(digest)) {
    return stretches;
  }
  whole_.insert(digest, true);
  return {};
}

void StretchHistory::note_program(uint64_t number) {
  if (std::exchange(awaits_program_, false)) recent_.front().program = number;
}

void StretchHistory::note_reuse(uint64_t program) {
  const auto found = std::ranges::find(recent_, program, &Outline::program);
  if (found != recent_.end()) found->is_reused = true;
}

Stretches StretchHistory::recall(const Outline& outline) {
  std::vector<std::list<Known>::iterator> longest_first;
  for (auto it = known_.begin(); it != known_.end(); ++it) longest_first.push_back(it);
  std::ranges::stable_sort(longest_first, std::greater(), [](auto it) { return it->ids.size(); });

  Stretches found;
  std::vector<std::list<Known>::iterator> used;
  std::vector<int64_t> ids = outline.ids;
  for (const auto known : longest_first) {
    const auto search = [&](auto from) {
      return std::search(from, ids.end(), known->ids.begin(), known->ids.end());
    };
    for (auto match = search(ids.begin()); match != ids.end(); match = search(match)) {
      const size_t begin = match - ids.begin();
      found.push_back({begin, begin + known->ids.size()});
      used.push_back(known);
      match = std::fill_n(match, known->ids.size(), -1);
    }
  }
  std::ranges::sort(found, {}, &Stretch::begin);
  found = if_most(outline, found);
  if (found.empty()) return {};
  for (const auto known : used) known_.splice(known_.begin(), known_, known);
  return found;
}

// With the steps that have the same ops at other sizes, or with other static arguments.
Stretches StretchHistory::compare_by_position(const Outline& outline) {
  Stretches common = {{0, outline.size()}};
  std::vector<int64_t> varying;
  size_t forms = 0;
  for (const Outline& other : recent_) {
    if (other.size() != outline.size()) continue;
    Stretches equal = {{0, 0}};
    std::vector<int64_t> differing;
    bool has_resized_op = false;
    for (size_t i = 0; i < outline.size(); ++i) {
      if (outline.ids[i] == other.ids[i]) {
        equal.back().end = i + 1;
        continue;
      }
      equal.push_back({i + 1, i + 1});
      differing.insert(differing.end(), {outline.ids[i], other.ids[i]});
      has_resized_op |= outline.names[i] == other.names[i];
    }
    if (!has_resized_op || if_most(outline, equal, weight_of(other)).empty()) continue;
    common = intersection(common, equal);
    varying.insert(varying.end(), differing.begin(), differing.end());
    ++forms;
  }
  // Ops that have varied beside another model need no second proof.
  const auto has_varied = [&](int64_t id) { return varying_ops_.find(id); };
  if (forms < (std::ranges::all_of(varying, has_varied) ? 1 : kFormsOfOneLength)) return {};
  for (const int64_t id : varying) varying_ops_.insert(id, true);
  return if_most(outline, common);
}

// With the last steps that share most of their ops with it, if none of those has come again.
Stretches StretchHistory::compare_by_search(const Outline& outline) const {
  Stretches common = {{0, outline.size()}};
  size_t forms = 0;
  for (const Outline& other : recent_) {
    const size_t weight = weight_of(other);
    if (!is_most(weight, weight_of(outline)) || !is_most(weight_of(outline), weight)) continue;
    const Stretches shared = if_most(outline, shared_stretches(outline.ids, other.ids), weight);
    if (shared.empty()) continue;
    if (other.is_reused) break;
    // The oldest may be a first step, which also makes the optimizer's state.
    if (++forms == kFormsOfAnyLength) return if_most(outline, common);
    common = intersection(common, shared);
  }
  return {};
}

void StretchHistory::learn(const Outline& outline, const Stretches& stretches) {
  for (const auto [begin, end] : stretches) {
    const auto own = std::span(outline.ids).subspan(begin, end - begin);
    known_.remove_if([&](const Known& it) { return std::ranges::equal(it.ids, own); });
    known_.push_front({{own.begin(), own.end()}});
    if (known_.size() > kMostKnown) known_.pop_back();
  }
}

}  // namespace podling::graph
