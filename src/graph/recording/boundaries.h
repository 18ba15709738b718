// Where one round of the user's loop ends and the next begins, in a loop that never says so.
#pragma once

#include <unordered_map>

#include "graph/recording/value.h"

namespace podling::graph {

// What an op tells of the loop that it is a part of.
struct Role {
  enum Pass : uint8_t {
    kNone,
    kForward,       // autograd records it
    kBackward,      // of a graph that is kept for another
    kLastBackward,  // of one that is freed
  };

  Pass pass = kNone;
  bool takes_parameter = false;  // known only while Boundaries::awaits_parameter()
  bool communicates = false;
  bool is_copy = false;  // autocast has autograd record its casts even under no_grad
  // For a product or a look-up: the contents of the weight's storage, and what is done with them.
  const ValuePtr* weight = nullptr;
  uint64_t use = 0;
  // If autograd keeps it for the weight's gradient: the contents of the other operand's storage.
  const ValuePtr* saved = nullptr;
};

// Not thread-safe, but for awaits_parameter(). Each method takes the epoch of the current tape.
class Boundaries {
 public:
  struct Boundary {
    const char* cause;
    // False if a read has already ended the program of the round before.
    bool needs_cut;
    bool keeps_pins = false;
  };

  // That before this op, if it is the first of a round.
  std::optional<Boundary> before(const Role& role, uint64_t epoch);
  void begin_optimizer_step() { is_optimizing_ = true; }
  void end_optimizer_step(uint64_t epoch);
  // The tape has been cut, but what it had begun goes on in the next.
  void carry_over(uint64_t epoch, uint64_t next_epoch);
  // The user has ended the round.
  void reset();

  bool follows_optimizer_step(uint64_t epoch) const {
    return ended_ == kByOptimizer && ended_epoch_ == epoch;
  }
  bool awaits_parameter() const { return ended_.load(std::memory_order_relaxed) == kByBackward; }

 private:
  enum Ending : uint8_t { kNot, kByBackward, kByOptimizer };

  std::optional<Boundary> after_ending(const Role& role, uint64_t epoch);
  std::optional<Boundary> at_weight(const Role& role, uint64_t epoch);
  bool repeats_abandoned_pass(const Role& role, uint64_t epoch);

  std::atomic<Ending> ended_ = kNot;
  uint64_t ended_epoch_ = 0;
  bool is_optimizing_ = false;
  bool is_evaluating_ = false;  // the last round has ended at a weight
  uint64_t forward_epoch_ = 0;  // set while a forward pass awaits its backward pass
  // The uses of weights in this round, each with its epoch.
  std::unordered_map<uint64_t, uint64_t> uses_;
  // The same for those that autograd has recorded, each with what it saved the first time.
  std::unordered_map<uint64_t, std::pair<uint64_t, std::weak_ptr<Value>>> saved_;
};

}  // namespace podling::graph
