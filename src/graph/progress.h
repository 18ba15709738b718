#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <set>

#include "graph/program.h"

namespace podling::graph {

// Raised when a condition that a program checked was false.
struct CheckFailed : hlo::Error {
  explicit CheckFailed(const hlo::Complaint& complaint)
      : Error(complaint.message), kind(complaint.kind) {}
  hlo::Complaint::Kind kind;
};

// Waits call `check` a few times a second, holding no lock. It throws to end the wait.
void set_interrupt_check(std::function<void()> check);

// Which steps of a device have finished, and what they have to report. Steps count from 1.
class Progress {
 public:
  uint64_t begin_step();
  void finish_step(uint64_t step);
  void add_status(uint64_t step, runtime::BufferPtr status, ProgramPtr program);
  void add_failure(FailurePtr failure);

  // Of the latest programs that others took part in, oldest first.
  void add_fingerprint(uint64_t fingerprint);
  std::vector<uint64_t> fingerprints();

  uint64_t last_step();
  bool idle();
  // Returns once every step up to this one has finished.
  void wait(uint64_t step);
  // Each raises what finished steps have left, and only once.
  void raise_complaint(runtime::Client& client);
  void raise_failure();

 private:
  struct Status {
    uint64_t step;
    runtime::BufferPtr buffer;
    ProgramPtr program;
  };

  std::mutex mutex_;
  std::condition_variable finished_;
  uint64_t last_step_ = 0;
  std::set<uint64_t> unfinished_;
  std::deque<Status> statuses_;
  std::deque<uint64_t> fingerprints_;
  FailurePtr failure_;
};

}  // namespace podling::graph
