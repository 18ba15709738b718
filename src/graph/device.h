#pragma once

#include "graph/executor.h"
#include "graph/tape.h"

namespace podling::graph {

// One device's tape, and the rules for when it is cut. Thread-safe.
class Device {
 public:
  // Exclusive access to the tape. Nothing may wait, least of all for Python, while it lives.
  struct Recording {
    std::unique_lock<std::mutex> lock;
    Tape& tape;
  };

  Device(runtime::Client& client, int index) : client_(client), executor_(client, index) {}

  Recording lock() { return {std::unique_lock(mutex_), tape_}; }
  // As lock(), after the cut that is due: the tape is full, or one is armed and this op begins the
  // next training step.
  Recording record(bool begins_step);

  // Asks for a cut when the next training step begins, unless something else cuts first.
  void arm();
  bool armed() const { return armed_.load(std::memory_order_relaxed); }

  // Starts all recorded work.
  void sync();
  // Waits for all started work.
  void wait();
  bool idle() { return executor_.progress().idle(); }

  // Null while the value is on the tape.
  DataPtr data(const Value& value);
  // Cuts if the value is on the tape, and waits for it.
  runtime::HostArray read(const ValuePtr& value);

 private:
  // Releases the lock.
  void cut(Recording recording, bool keep_pins = false);

  runtime::Client& client_;
  std::mutex mutex_;
  Tape tape_;
  std::atomic<bool> armed_ = false;
  Executor executor_;
};

}  // namespace podling::graph
