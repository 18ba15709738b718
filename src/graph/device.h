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

  Device(runtime::Client& client, int index, Mode mode);

  // Finishes all work first.
  void set_mode(Mode mode);
  TeamPtr team();

  Recording lock() { return {std::unique_lock(mutex_), tape_}; }
  // As lock(), after the cut that is due: the tape is full, or one is armed and this op begins the
  // next training step.
  Recording record(bool begins_step);

  // Asks for a cut when the next training step begins, unless something else cuts first.
  void arm();
  bool armed() const { return armed_.load(std::memory_order_relaxed); }

  // Starts all recorded work.
  void sync();
  // The same, as a read does it: one replica may do so without changing the others' next step.
  void flush() { flush(lock()); }
  // Waits for all started work.
  void wait();
  bool idle() { return executor_.progress().idle(); }

  // Null while the value is on the tape.
  DataPtr data(const Value& value);
  // Has the value computed, if it is on the tape, and waits for it.
  DataPtr compute(const ValuePtr& value);
  runtime::HostArray read(const ValuePtr& value);
  std::vector<uint64_t> fingerprints() { return executor_.progress().fingerprints(); }

 private:
  // Both release the lock.
  void flush(Recording recording);
  void cut(Recording recording, bool keep_pins = false);
  // Among replicas: runs only what the slot needs. Null if a cut must do instead.
  DataPtr peek(Ref slot);

  runtime::Client& client_;
  int index_;
  std::mutex mutex_;
  TeamPtr team_;
  Tape tape_;
  std::map<Ref, DataPtr> peeked_;
  // Whether the host has been reading one value after another, as when it generates text.
  bool reads_cut_ = false;
  std::atomic<bool> armed_ = false;
  Executor executor_;
};

}  // namespace podling::graph
