#include "graph/recording/tape.h"

#include <algorithm>
#include <atomic>
#include <utility>

#include "graph/program/offsets.h"
#include "graph/recording/draws.h"
#include "hlo/ops/ops.h"

namespace podling::graph {
namespace {

// A tape is cut early if its second half is this many rounds of one loop. Deep models repeat too,
// and must stay in one program, hence the high count.
constexpr size_t kLoopRounds = 64;
constexpr size_t kFirstPeriodSearch = 512;
constexpr size_t kMostOps = 1 << 15;
// Inputs that only the tape still holds, such as past batches.
constexpr int64_t kMostAbandonedBytes = int64_t{1} << 30;
constexpr size_t kReviewInterval = 64;
// Undoing a write to a part means copying the whole, which a decoder's cache cannot afford.
constexpr int64_t kMostUndoneCacheBytes = 1 << 16;

std::atomic<uint64_t> next_epoch = 1;

bool is_held(const ValuePtr& value) { return value.use_count() > 1; }

uint64_t key_of(uint64_t seed, uint64_t offset) {
  return seed ^ ((offset >> 32) * 0x9E3779B97F4A7C15);
}

}  // namespace

Tape::Tape()
    : epoch_(next_epoch++),
      first_epoch_(epoch_),
      next_review_(kReviewInterval),
      next_period_search_(kFirstPeriodSearch) {}

Ref Tape::use(const ValuePtr& value) {
  if (value->epoch == epoch_) return value->ref;
  hlo::require(value->data != nullptr, "a tensor is pending on another tape");
  if (const FailurePtr failure = value->data->failure()) failure->refuse();
  return add_input(value);
}

Ref Tape::add_input(const ValuePtr& value) {
  value->epoch = epoch_;
  value->ref = ~static_cast<Ref>(step_.inputs.size());
  step_.inputs.push_back({.data = value->data, .value = value});
  input_values_.push_back(value);
  return value->ref;
}

Ref Tape::input(const Scalar& scalar) {
  step_.inputs.push_back({.scalar = scalar});
  input_values_.emplace_back();
  return ~static_cast<Ref>(step_.inputs.size() - 1);
}

std::array<Ref, 3> Tape::random_state(uint64_t seed, uint64_t offset) {
  const auto counter = static_cast<uint32_t>(offset);
  if (last_draw_ && last_draw_->key == key_of(seed, offset) && last_draw_->counter + 1 == counter) {
    last_draw_->counter = counter;
    last_draw_->refs[2] = append(next_counter(), std::span(last_draw_->refs).last(1));
    return last_draw_->refs;
  }
  return new_random_state(seed, offset);
}

std::array<Ref, 3> Tape::new_random_state(uint64_t seed, uint64_t offset) {
  const uint64_t key = key_of(seed, offset);
  const auto counter = static_cast<uint32_t>(offset);
  if (open_segment_) open_segment_->draws[~static_cast<Ref>(step_.inputs.size())] = {seed, offset};
  const auto word = [&](uint64_t bits) { return input({hlo::kU32, {bits & UINT32_MAX}}); };
  return last_draw_.emplace(Draw{key, counter, {word(key), word(key >> 32), word(counter)}}).refs;
}

Ref Tape::append(const OpPtr& op, std::span<const Ref> operands) {
  const auto first = static_cast<Ref>(slot_types_.size());
  const bool is_first_exchange = op->fragment.communicates && !step_.differentiated.empty() &&
                                 !std::exchange(forward_pass_communicates_, true);
  if (is_first_exchange || !op->fragment.checks.empty()) failure_points_.push_back(first);
  step_.append(op, operands, origin_);
  for (const hlo::Type& type : op->fragment.results) {
    slot_types_.push_back(&type);
    slot_values_.emplace_back();
    is_partial_write_.push_back(op->writes_a_part);
    step_.replaced.push_back(kNoRef);
  }
  return first;
}

ValuePtr Tape::hold(Ref ref) {
  if (ref < 0) return input_values_[~ref];
  ValuePtr& value = slot_values_[ref];
  if (!value) value = std::make_shared<Value>(Value{slot_types_[ref]->dtype, nullptr, epoch_, ref});
  return value;
}

void Tape::replace(Value& old, Value& now, bool keeps_layout) {
  if (old.epoch != epoch_ || &old == &now) return;
  old.overwritten = true;
  if (!keeps_layout || now.data != nullptr || now.replaces >= 0) return;
  now.replaces = old.ref < 0 ? ~old.ref : old.replaces;
  const bool is_alike = old.ref < 0 ? old.data->type == *slot_types_[now.ref]
                                    : *slot_types_[old.ref] == *slot_types_[now.ref];
  if (is_alike && old.ref < now.ref) step_.replaced[now.ref] = old.ref;
  if (const auto& thread = this_thread();
      std::exchange(last_writer_, thread.get()) != thread.get()) {
    step_.writers.emplace_back(thread);
  }
}

void Tape::pin_live_values() {
  int64_t bytes = 0;
  for (const ValuePtr& value : slot_values_) {
    if (is_held(value) && value->replaces < 0) bytes += slot_types_[value->ref]->bytes();
  }
  for (const ValuePtr& value : slot_values_) {
    if (value) value->pinned = is_held(value) && bytes <= kSpareBytes;
  }
}

Step Tape::ancestors(Ref slot) const {
  Step step = step_.ancestors({{slot, -1, std::make_shared<Data>(*slot_types_[slot])}});
  step.epoch = first_epoch_;
  for (Step::CheckSite& site : step.check_sites) site.position += taken_ops_;
  step.is_peek = true;
  return step;
}

int64_t Tape::abandoned_bytes() const {
  int64_t bytes = 0;
  for (const ValuePtr& value : input_values_) {
    if (value.use_count() == 1 && !value->overwritten) bytes += value->data->type.bytes();
  }
  return bytes;
}

bool Tape::review() {
  const size_t size = step_.ops.size();
  if (!cut_at_) {
    // A backward pass and an optimizer's step come to an end, and a cut would hold all gradients.
    const size_t most = step_.trains ? 2 * kMostOps : kMostOps;
    const bool must_cut = size >= most || abandoned_bytes() > kMostAbandonedBytes;
    if (must_cut || size >= next_period_search_) {
      next_period_search_ *= 2;
      // A forward pass over the time steps of a sequence belongs in one program, while it fits.
      const bool tells_offsets = !must_cut && !step_.differentiated.empty();
      const std::vector<int32_t> with_offsets = ids_with_offsets(step_);
      std::vector<int32_t> ids;
      for (size_t i = size / 2; i < size; ++i) {
        ids.push_back(tells_offsets ? with_offsets[i] : step_.ops[i]->id);
      }
      const size_t period = smallest_period(ids);
      // Whole rounds make the next tape start at the same point of the loop as this one.
      if (period * (must_cut ? 2 : kLoopRounds) <= ids.size()) {
        cut_at_ = (size + period - 1) / period * period;
      } else if (must_cut) {
        cut_at_ = size;
      }
    }
  }
  next_review_ = cut_at_.value_or(size + std::max(kReviewInterval, size / 8));
  return size >= next_review_;
}

Deferral Tape::deferral(int64_t large) const {
  Deferral deferral;
  for (const ValuePtr& value : slot_values_) {
    if (!is_held(value) || value->wanted) continue;
    const int64_t count = hlo::product(slot_types_[value->ref]->shape);
    if (count >= large && (value->deferred || has_loss_of(step_, count))) {
      deferral.add(step_, value->ref);
    }
  }
  const auto is_wanted = [&](const auto& moved) {
    return slot_values_[moved.first] && slot_values_[moved.first]->wanted;
  };
  return std::ranges::any_of(deferral.ops, is_wanted) ? Deferral() : deferral;
}

Step Tape::take(bool keep_pins, int64_t large) {
  const Deferral deferred = deferral(large);
  // The moved ops' results are taken off this tape, and their other operands are held instead.
  std::map<Ref, ValuePtr> values;
  for (const auto& [slot, moved] : deferred.ops) {
    for (const Ref ref : moved.operands) {
      if (!values.contains(ref)) values[ref] = hold(ref);
    }
    values[slot] = std::exchange(slot_values_[slot], nullptr);
  }
  Step step = take_all(keep_pins);

  std::map<Ref, Ref> renamed;
  for (const auto& [slot, moved] : deferred.ops) {
    std::vector<Ref> operands;
    for (const Ref ref : moved.operands) {
      if (!renamed.contains(ref)) {
        renamed[ref] = values[ref] ? add_input(values[ref]) : input(step.inputs[~ref].scalar);
        if (values[ref]) values[ref]->overwritten = true;  // which is no reason for an early cut
      }
      operands.push_back(renamed[ref]);
    }
    const Ref ref = renamed[slot] = append(moved.op, operands);
    if (const ValuePtr& value = slot_values_[ref] = values[slot]) {
      *value = {.dtype = value->dtype, .epoch = epoch_, .ref = ref, .deferred = true};
    }
  }
  return step;
}

Step::Undo Tape::undo_of(const Step::Output& output) const {
  if (is_partial_write_[output.slot] && !step_.trains &&
      output.data->type.bytes() > kMostUndoneCacheBytes) {
    return {};
  }
  const auto after = std::ranges::upper_bound(failure_points_, output.slot);
  const Ref last_point = after == failure_points_.begin() ? 0 : *std::prev(after);
  Ref earlier = output.slot;
  while (earlier >= last_point) earlier = step_.replaced[earlier];
  return {earlier < 0 ? kNoRef : earlier, output.alias >= 0};
}

Step Tape::take_all(bool keep_pins) {
  Step& step = step_;
  step.epoch = first_epoch_;
  for (Step::CheckSite& site : step.check_sites) site.position += taken_ops_;
  for (size_t op = 0; taken_ops_ > 0 && op <= size(); ++op)
    step.positions.push_back(taken_ops_ + op);
  std::vector<bool> taken(step.inputs.size());
  for (const ValuePtr& value : slot_values_) {
    if (!value || !(is_held(value) || (keep_pins && value->pinned && !value->overwritten)))
      continue;
    value->data = std::make_shared<Data>(*slot_types_[value->ref]);
    value->data->offloaded = std::exchange(value->offloads, false);
    value->overwritten = false;
    step.outputs.push_back({value->ref, -1, value->data, {}, value});
  }
  // Backwards, so that of several versions of a tensor the last takes over its memory.
  for (auto output = step.outputs.rbegin(); output != step.outputs.rend(); ++output) {
    const int32_t input = std::exchange(slot_values_[output->slot]->replaces, -1);
    if (input < 0 || taken[input] || step.inputs[input].data->type != output->data->type) continue;
    taken[input] = true;
    output->alias = input;
    if (step.inputs[input].is_offloaded()) output->data->offloaded = true;
    output->data->stays_apart = step.inputs[input].data->stays_apart;
    step.inputs[input].donatable = !is_held(input_values_[input]);
  }
  for (Step::Output& output : step.outputs) output.undo = undo_of(output);

  // The next tape is most likely as long as this one.
  Step taken_step = std::move(step_);
  const size_t slot_count = slot_types_.size();
  *this = Tape();
  step_.ops.reserve(taken_step.ops.size());
  step_.code.reserve(taken_step.code.size());
  step_.inputs.reserve(taken_step.inputs.size());
  step_.replaced.reserve(slot_count);
  slot_types_.reserve(slot_count);
  slot_values_.reserve(slot_count);
  return taken_step;
}

size_t smallest_period(std::span<const int32_t> ids) {
  // border[i]: the longest proper prefix of ids[0..i] that is also its suffix.
  std::vector<size_t> border(ids.size());
  for (size_t i = 1; i < ids.size(); ++i) {
    size_t length = border[i - 1];
    while (length > 0 && ids[i] != ids[length]) length = border[length - 1];
    border[i] = ids[i] == ids[length] ? length + 1 : 0;
  }
  return ids.empty() ? 1 : ids.size() - border.back();
}

}  // namespace podling::graph
