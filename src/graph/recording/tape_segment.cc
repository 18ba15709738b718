// The methods of Tape that copy a segment out of it, and into it.
#include <map>
#include <utility>

#include "graph/recording/tape.h"

namespace podling::graph {

void Tape::begin_segment() {
  last_draw_.reset();
  open_segment_ = {step_.ops.size(), step_.inputs.size(), static_cast<Ref>(slot_types_.size())};
}

std::optional<TapeSegment> Tape::end_segment() {
  if (!open_segment_) return std::nullopt;
  const OpenSegment open = *std::exchange(open_segment_, std::nullopt);
  last_draw_.reset();

  // Descending, so that earlier slots come first, and then the inputs as they were numbered.
  std::map<Ref, Ref, std::greater<>> renamed;
  for (size_t i = open.inputs; i < step_.inputs.size(); ++i) renamed[~static_cast<Ref>(i)];
  step_.for_each_op([&](size_t index, const auto& /*op*/, std::span<const Ref> refs, Ref) {
    for (const Ref ref : refs) {
      if (index >= open.ops && ref < open.slots) renamed[ref];
    }
  });

  TapeSegment segment{.first_slot = open.slots};
  segment.body.trains = step_.trains;
  for (const size_t op : step_.differentiated) {
    if (op >= open.ops) segment.body.differentiated.push_back(op - open.ops);
  }
  for (auto& [ref, name] : renamed) {
    name = ~static_cast<Ref>(segment.outside.size());
    TapeSegment::Outside& outside = segment.outside.emplace_back();
    outside.ref = ref;
    outside.value = (ref < 0 ? input_values_[~ref] : slot_values_[ref]).get();
    if (outside.value != nullptr) continue;
    if (ref >= 0) return std::nullopt;
    outside.scalar = step_.inputs[~ref].scalar;
    if (const auto draw = open.draws.find(ref); draw != open.draws.end()) {
      outside.draw = draw->second;
    }
  }
  step_.for_each_op([&](size_t index, const auto& /*op*/, std::span<const Ref> refs, Ref) {
    if (index < open.ops) return;
    std::vector<Ref> operands;
    for (const Ref ref : refs)
      operands.push_back(ref < open.slots ? renamed[ref] : ref - open.slots);
    segment.body.append(step_.ops[index], operands);
  });
  return segment;
}

Ref Tape::append(const TapeSegment& segment, std::span<const Ref> outside) {
  last_draw_.reset();
  const auto first = static_cast<Ref>(slot_types_.size());
  step_.trains |= segment.body.trains;
  auto differentiated = segment.body.differentiated.begin();
  std::vector<Ref> operands;
  segment.body.for_each_op([&](size_t index, const auto& /*op*/, std::span<const Ref> refs, Ref) {
    for (; differentiated != segment.body.differentiated.end() && *differentiated == index;
         ++differentiated) {
      note_differentiated();
    }
    operands.clear();
    for (const Ref ref : refs) operands.push_back(ref < 0 ? outside[~ref] : first + ref);
    append(segment.body.ops[index], operands);
  });
  return first;
}

}  // namespace podling::graph
