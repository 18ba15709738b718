// A step whose check fails changes no tensor from there on, just as if the op had raised. The host
// hears of it later, so each program takes the status of the one before, and changes none either.
#pragma once

#include "graph/recording/step.h"

namespace podling::graph {

// A program's int32 status.
struct Status {
  static constexpr int32_t kKinds = 4;
  static constexpr int32_t of(Failure::Kind kind) { return 1 + kind; }

  Failure::Kind kind() const { return static_cast<Failure::Kind>(code % kKinds - 1); }
  // The first of its checks that has failed; -1 if it was an earlier program's or another
  // replica's.
  int32_t check() const { return code / kKinds - 1; }

  int32_t code = 0;
};

// The first op whose results another replica's failure spoils, or else the number of ops.
size_t first_exchange(const Step& step);

// Follows Step::replay, and makes the writes to tensors depend on the status.
class Undoing {
 public:
  Undoing(const Step& step, const hlo::Value& earlier_status);

  void after_op(size_t op, Step::Replayed& replayed);
  // Nothing if the step cannot fail by itself.
  std::optional<hlo::Value> status() const;
  const std::vector<hlo::DeviceAssert>& assertions() const { return assertions_; }

 private:
  void set_status(const hlo::Value& status);
  void share_status(const hlo::Value& token);

  const Step& step_;
  bool has_local_values_ = false;
  // Between these ops it is unknown whether all replicas have got so far.
  size_t first_exchange_;
  size_t last_exchange_ = 0;
  std::map<Ref, Ref> fallbacks_;  // of the slots that have yet to be guarded
  hlo::Value status_, is_well_;
  std::vector<hlo::DeviceAssert> assertions_;
};

}  // namespace podling::graph
