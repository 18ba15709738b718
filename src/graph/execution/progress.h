#pragma once

#include <condition_variable>
#include <deque>
#include <set>

#include "graph/recording/step.h"

namespace podling::graph {

// One run of a program that others take part in.
struct CollectiveLaunch {
  Fingerprint fingerprint;
  uint64_t program;  // its number
};

// What the watchdog needs to know of a device.
struct DeviceStatus {
  uint64_t launch_count;
  std::vector<CollectiveLaunch> latest;  // oldest first
  bool awaited;                          // whether a thread waits for a step to finish
};

// Which steps of a device have finished. Steps count from 1.
class Progress {
 public:
  uint64_t begin_step();
  void finish_step(uint64_t step);

  // Returns how many there have been.
  uint64_t add_launch(CollectiveLaunch launch);
  // With the launches after the first `known`, as far as they have been kept.
  DeviceStatus status(uint64_t known = 0);

  uint64_t last_step();
  bool idle();
  // Returns once every step up to this one has finished.
  void wait(uint64_t step);

 private:
  std::mutex mutex_;
  std::condition_variable finished_;
  uint64_t last_step_ = 0;
  std::set<uint64_t> unfinished_;
  std::deque<CollectiveLaunch> launches_;
  uint64_t launch_count_ = 0;
  std::atomic<int> waiters_ = 0;
};

}  // namespace podling::graph
