#pragma once

#include "graph/execution/executor.h"
#include "graph/recording/boundaries.h"
#include "graph/recording/tape.h"
#include "graph/stacks/stacks.h"

namespace podling::graph {

// While set, each op runs as soon as it has been recorded.
inline std::atomic<bool> eager = false;

class Negotiator;

// One device's tape, and the rules for when it is cut. Thread-safe.
class Device {
 public:
  // Exclusive access to the tape. Nothing may wait, least of all for Python, while it lives.
  struct Recording {
    std::unique_lock<std::mutex> lock;
    Tape& tape;
  };

  Device(runtime::Client& client, int index, Mode mode);
  ~Device();
  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;

  // Finishes all work first.
  void set_mode(Mode mode);
  DeviceGroupPtr group();

  Recording lock() { return {std::unique_lock(mutex_), tape_}; }
  // As lock(), after the cut that is due: the tape is full, or this op begins a round of a loop.
  Recording record(const Role& role = {});
  bool awaits_parameter() const { return boundaries_.awaits_parameter(); }

  void begin_optimizer_step();
  // The tape is cut when the next round begins, unless something else cuts it first.
  void end_optimizer_step();
  // Where the next op goes, and the first tape whose ops a failure may yet undo.
  Position position();
  uint64_t first_open_epoch();

  // Within a region no round ends. Within a whole one nothing cuts: what would, raises.
  struct Region {
    std::string name;
    bool whole = false;
  };
  void set_region(std::optional<Region> region);
  // Of the ops and wiring of all steps that have been cut in a region since the last call.
  uint64_t take_digest();

  // Starts all recorded work.
  void sync();
  // The same, as a read does it: one replica may do so without changing the others' next step.
  void flush(const char* cause = "read") { flush(lock(), cause); }
  // Waits for all started work.
  void wait();
  // For the end of the process: runs the checks that are left, and raises any thread's failure.
  void finish();
  bool idle() { return executor_.progress().idle(); }

  // Null while the value is on the tape.
  DataPtr data(const Value& value);
  // Has the value computed, if it is on the tape, and waits for it.
  DataPtr compute(const ValuePtr& value);
  runtime::HostArray read(const ValuePtr& value);
  DeviceStatus status(uint64_t known = 0) { return executor_.progress().status(known); }
  Negotiator& negotiator() { return *negotiator_; }

 private:
  friend class Negotiator;

  struct Cut {
    const char* cause;
    bool keeps_pins = false;
    // Whether the other replicas make it too. A read may be this one's alone.
    bool is_shared = true;
  };

  struct Started {
    std::vector<Executor::Submitted> parts;
    const char* cause;
    int64_t op_count;
    std::string region;
  };

  // These two release the lock.
  void flush(Recording recording, const char* cause);
  void cut(Recording recording, Cut cut);
  Cut flushing(const char* cause) const;
  Started start(Step step, const char* cause);
  // Without the lock. Returns the step that it has waited for.
  uint64_t await(const Started& started);
  // Among replicas: runs only what the slot needs. If a cut must do instead, it returns null and
  // keeps the lock.
  DataPtr peek(Recording& recording, Ref slot);
  void require_cuttable() const;
  // Empties the tape. Nothing if no program need run.
  std::optional<Step> take(bool keep_pins);
  std::optional<Step> prepare(Step step);
  void raise_failure(uint64_t last_step, bool anyones = false);

  runtime::Client& client_;
  int index_;
  std::mutex mutex_;
  DeviceGroupPtr group_;
  Tape tape_;
  std::map<Ref, DataPtr> peeked_;
  std::optional<Region> region_;
  uint64_t digest_ = 0;
  // Whether the host has been reading one value after another, as when it generates text.
  bool reads_cut_ = false;
  Boundaries boundaries_;
  Stacks stacks_;
  Executor executor_;
  std::unique_ptr<Negotiator> negotiator_;
};

}  // namespace podling::graph
