#pragma once

#include <condition_variable>
#include <deque>
#include <set>

#include "graph/program.h"

namespace podling::graph {

// Raised when a condition that a program checked was false.
struct CheckFailed : hlo::Error {
  explicit CheckFailed(const hlo::Complaint& complaint)
      : Error(complaint.message), kind(complaint.kind) {}
  hlo::Complaint::Kind kind;
};

// One run of a program that others take part in.
struct Meeting {
  Fingerprint fingerprint;
  uint64_t program;  // its number
};

// What the watchdog needs to know of a device.
struct Standing {
  uint64_t meeting_count;
  std::vector<Meeting> latest;  // oldest first
  // Whether a step has not finished, and whether a thread waits for that.
  bool busy;
  bool awaited;
};

// Which steps of a device have finished, and what they have to report. Steps count from 1.
class Progress {
 public:
  uint64_t begin_step();
  void finish_step(uint64_t step);
  void add_status(uint64_t step, runtime::BufferPtr status, ProgramPtr program);
  void add_failure(FailurePtr failure);

  // Returns how many there have been.
  uint64_t add_meeting(Meeting meeting);
  // With the meetings after the first `known`, as far as they have been kept.
  Standing standing(uint64_t known = 0);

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
  std::deque<Meeting> meetings_;
  uint64_t meeting_count_ = 0;
  std::atomic<int> waiters_ = 0;
  FailurePtr failure_;
};

}  // namespace podling::graph
