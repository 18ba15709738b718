#pragma once

#include <array>
#include <map>
#include <optional>
#include <span>

#include "graph/recording/deferral.h"
#include "graph/recording/tape_segment.h"

namespace podling::graph {

// The ops recorded since the last cut. Not thread-safe: Device guards its own.
class Tape {
 public:
  Tape();

  // Makes a value an operand. Raises its failure if it has one.
  Ref use(const ValuePtr& value);
  // A new run-time input, whatever other inputs have the same value.
  Ref input(const Scalar& scalar);
  // Two key words and a counter, all uint32, for the draw at `offset` in the stream of `seed`.
  // Consecutive draws count on the device, so that a step uploads one counter, not one per draw.
  std::array<Ref, 3> random_state(uint64_t seed, uint64_t offset);
  // The same, always as three new inputs.
  std::array<Ref, 3> new_random_state(uint64_t seed, uint64_t offset);

  // Returns the slot of the op's first result; the others follow it.
  Ref append(const OpPtr& op, std::span<const Ref> operands);
  ValuePtr hold(Ref ref);
  // Says that `now` has taken the place of `old` in a tensor. In another layout, it cannot be
  // undone.
  void replace(Value& old, Value& now, bool keeps_layout = true);
  // Of the next op.
  void note_differentiated() { step_.differentiated.push_back(size()); }
  void note_training() { step_.trains = true; }

  // Between these two the tape is never full. The second gives nothing if it has been cut.
  void begin_segment();
  std::optional<TapeSegment> end_segment();
  bool in_segment() const { return open_segment_.has_value(); }
  // Returns the slot of the segment's first result.
  Ref append(const TapeSegment& segment, std::span<const Ref> outside);

  // Marks the values alive now, unless they are large, as results of a cut that keeps pins.
  void pin_live_values();

  // The step that computes one slot and leaves the tape as it is.
  Step ancestors(Ref slot) const;

  bool communicates() const { return step_.communicates; }
  bool has_checks() const { return !step_.check_sites.empty(); }
  // It changes whenever the refs do.
  uint64_t epoch() const { return epoch_; }
  // These two go on as if no prefix had been taken.
  uint64_t first_epoch() const { return first_epoch_; }
  size_t position() const { return taken_ops_ + size(); }
  const Step& step() const { return step_; }
  size_t size() const { return step_.ops.size(); }
  bool empty() const { return step_.ops.empty(); }
  // Of the ops that are appended from now on.
  void set_origin(Origin origin) { origin_ = origin; }
  // Whether it is time for a cut that nobody asked for.
  bool full() { return step_.ops.size() >= next_review_ && !open_segment_ && review(); }

  // Empties the tape. Each slot that is still held becomes an output and gets its Data, but for
  // logits of `large` elements or more, which stay on the tape with the ops that give them.
  Step take(bool keep_pins = false, int64_t large = INT64_MAX);
  // The step of the first `count` ops. The rest stay, and take its outputs as inputs.
  Step take_prefix(size_t count);

 private:
  struct Draw {
    uint64_t key;
    uint32_t counter;
    std::array<Ref, 3> refs;
  };

  struct OpenSegment {
    size_t ops;
    size_t inputs;
    Ref slots;
    std::map<Ref, std::pair<uint64_t, uint64_t>> draws;
  };

  Ref add_input(const ValuePtr& value);
  void truncate(size_t ops, size_t code, Ref slots);
  bool review();
  Deferral deferral(int64_t large) const;
  Step take_all(bool keep_pins);
  Step::Undo undo_of(const Step::Output& output) const;
  int64_t abandoned_bytes() const;

  uint64_t epoch_;
  uint64_t first_epoch_;
  size_t taken_ops_ = 0;
  Step step_;
  Origin origin_;
  std::vector<ValuePtr> input_values_;  // null for scalars
  std::vector<const hlo::Type*> slot_types_;
  std::vector<ValuePtr> slot_values_;   // null where never held
  std::vector<bool> is_partial_write_;  // by slot
  // The first slots of the ops from which on the step may have failed.
  std::vector<Ref> failure_points_;
  bool forward_pass_communicates_ = false;
  const void* last_writer_ = nullptr;
  std::optional<Draw> last_draw_;
  std::optional<OpenSegment> open_segment_;

  size_t next_review_;
  size_t next_period_search_;
  std::optional<size_t> cut_at_;
};

// The smallest p with ids[i] == ids[i + p] throughout.
size_t smallest_period(std::span<const int32_t> ids);

}  // namespace podling::graph
