#include "graph/program/offsets.h"

#include <algorithm>
#include <map>
#include <ranges>

#include "hlo/ops/ops.h"

namespace podling::graph {
namespace {

constexpr size_t kMostCourses = 1024;
// Offsets that move in step share one argument. A few may do so by chance, and parting them again
// would cost a compile.
constexpr size_t kSmallestGroup = 8;

constexpr int64_t kFixed = 0;
constexpr int64_t kAlone = -1;

// `view`, at `distance` from the offset that it is given.
OpPtr shifted(const OpPtr& view, int64_t distance) {
  if (distance == 0) return view;
  return make_op(view->fragment.parameters, [&](hlo::Values operands) {
    operands.back() = operands.back() + distance;
    return hlo::Builder::current().paste(view->fragment, operands)[0];
  });
}

}  // namespace

int64_t offset_in(const Step& step, Ref input) {
  return static_cast<int64_t>(step.inputs[~input].scalar.bits[0]);
}

std::array<Views, 2> live_views(const Step& step) {
  // An op's need is the number of the first collective that depends on it, or else one of these.
  constexpr int64_t kResult = INT64_MAX - 1;
  constexpr int64_t kDead = INT64_MAX;
  const Wiring wiring(step);
  std::vector<int64_t> needs;
  needs.reserve(step.ops.size());
  int64_t collectives = 0;
  for (const OpPtr& op : step.ops) {
    const int64_t own = op->fragment.checks.empty() ? kDead : kResult;
    needs.push_back(op->fragment.communicates ? collectives++ : own);
  }
  const auto pass_on = [&](Ref slot, int64_t need) {
    if (slot >= 0) needs[wiring.producer[slot]] = std::min(needs[wiring.producer[slot]], need);
  };
  for (const Step::Output& output : step.outputs) pass_on(output.slot, kResult);
  for (size_t i = needs.size(); i-- > 0;) {
    for (const Ref ref : wiring.operands[i]) pass_on(ref, needs[i]);
  }

  std::array<Views, 2> views;
  for (size_t i = 0; i < needs.size(); ++i) {
    if (const Slide* slide = step.ops[i]->slide.get(); slide != nullptr && needs[i] != kDead) {
      const std::span<const Ref> refs = wiring.operands[i];
      views[needs[i] < kResult ? 0 : 1].push_back({i, refs.data(), refs.back(), slide, needs[i]});
    }
  }
  return views;
}

struct Course {
  struct Place {
    int64_t first;
    // The members of a group have always been equally far from their first offsets.
    int64_t group = kFixed;
    bool aligned = true;

    bool operator==(const Place&) const = default;
  };

  void observe(const Step& step, const Views& views);

  std::vector<Place> places;  // one for each view
  int64_t groups = 0;
  uint64_t revision = 0;
};

void Course::observe(const Step& step, const Views& views) {
  for (const View& view : views | std::views::drop(places.size())) {
    places.push_back({offset_in(step, view.input)});
  }
  const std::vector<Place> before = places;
  std::map<int64_t, std::map<std::pair<int64_t, hlo::DType>, std::vector<Place*>>> parts;
  for (size_t i = 0; i < views.size(); ++i) {
    Place& place = places[i];
    const int64_t offset = offset_in(step, views[i].input);
    place.aligned = place.aligned && views[i].slide->is_aligned(offset);
    if (place.group == kAlone || (place.group == kFixed && offset == place.first)) continue;
    const hlo::DType dtype = step.inputs[~views[i].input].scalar.dtype;
    parts[place.group][{offset - place.first, dtype}].push_back(&place);
  }
  for (const auto& [group, by_shift] : parts) {
    if (group != kFixed && by_shift.size() == 1) continue;
    for (const auto& [shift, members] : by_shift) {
      const int64_t next = members.size() >= kSmallestGroup ? ++groups : kAlone;
      for (Place* place : members) place->group = next;
    }
  }
  if (places != before) ++revision;
}

bool Offsets::admit(const Step& step) const {
  for (const auto& [course, revision] : shared_) {
    if (course->revision != revision) return false;
  }
  return std::ranges::all_of(bindings_, [&](const Binding& it) {
    const int64_t offset = offset_in(step, it.input);
    return offset == (it.base ? offset_in(step, *it.base) : 0) + it.distance &&
           (!it.aligned || step.ops[it.op]->slide->is_aligned(offset));
  });
}

Step Offsets::settle(const Step& step) const {
  Step settled{.inputs = step.inputs,
               .outputs = step.outputs,
               .group = step.group,
               .differentiated = step.differentiated};
  auto binding = bindings_.begin();
  step.for_each_op([&](size_t i, const auto& /*op*/, std::span<const Ref> refs, Ref /*first*/) {
    if (binding == bindings_.end() || binding->op != i) {
      settled.append(step.ops[i], refs, step.origin(i));
      return;
    }
    std::vector<Ref> operands(refs.begin(), refs.end() - 1);
    if (const std::optional<Ref> base = binding->base) operands.push_back(*base);
    settled.append(binding++->form, operands, step.origin(i));
  });
  return settled;
}

OffsetHistory::OffsetHistory() : courses_(kMostCourses) {}

OffsetsPtr OffsetHistory::decide(const Step& step) {
  auto offsets = std::make_shared<Offsets>();
  const std::array<Views, 2> lists = live_views(step);
  for (size_t list = 0; list < lists.size(); ++list) {
    const Views& views = lists[list];
    if (views.empty()) continue;
    // Not the whole code: a loop's first step differs from its second, but has the same views.
    std::vector<uint64_t> key = {list, step.communicates ? step.fingerprint().with_ancestors : 0};
    for (const View& view : views) key.push_back(step.ops[view.op]->id);
    const auto course = courses_.find_or_make(key, [] { return std::make_shared<Course>(); });
    course->observe(step, views);
    if (step.communicates) offsets->shared_.emplace_back(course, course->revision);

    std::map<int64_t, Ref> leaders;
    for (size_t i = 0; i < views.size(); ++i) {
      const auto& [op, operands, input, slide, collective] = views[i];
      const auto& [first, group, aligned] = course->places[i];
      if (group == kFixed) {
        offsets->bindings_.push_back({op, input, std::nullopt, first, false, slide->fixed(first)});
        continue;
      }
      const Ref base = group == kAlone ? input : leaders.try_emplace(group, input).first->second;
      const int64_t distance = offset_in(step, input) - offset_in(step, base);
      const OpPtr form = shifted(aligned ? slide->aligned() : step.ops[op], distance);
      offsets->bindings_.push_back({op, input, base, distance, aligned, form});
    }
  }
  std::ranges::sort(offsets->bindings_, {}, &Offsets::Binding::op);
  return offsets;
}

std::vector<int32_t> ids_with_offsets(const Step& step) {
  std::vector<int32_t> ids;
  step.for_each_op([&](size_t i, const auto& /*op*/, std::span<const Ref> refs, Ref /*first*/) {
    const Op& op = *step.ops[i];
    ids.push_back(op.slide ? static_cast<int32_t>(HashWords()(
                                 std::array<int64_t, 2>{op.id, offset_in(step, refs.back())}))
                           : op.id);
  });
  return ids;
}

}  // namespace podling::graph
