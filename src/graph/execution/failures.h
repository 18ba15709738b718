// How the host learns that a step has failed, and who is told.
//
// From a failure on, no program changes a tensor. That lasts until a thread that has caused it, or
// whose writes it undoes, is about to raise it. Then a new generation of steps begins.
#pragma once

#include <deque>
#include <set>

#include "graph/program/program.h"

namespace podling::graph {

// A place on a tape.
struct Position {
  uint64_t epoch;
  size_t op;
};

// The steps of one device, until it is known how they have ended. Thread-safe.
class FailureLog {
 public:
  // Returns the step's generation. Of its Data, the log takes only weak references, and at once.
  uint64_t add_step(uint64_t id, std::shared_ptr<const Step> step);
  void add_status(uint64_t id, runtime::BufferPtr status, ProgramPtr program);
  // The step's program has not run to its end, and its ops from `first_undone` on have no effect.
  void add_failure(uint64_t id, FailurePtr failure, size_t first_undone);

  // Looks at the steps up to this one, which have finished, and at no later one: replicas must all
  // hear of a failure at the same line. What follows from a failed check loses its value.
  // Returns whether there is a failure that this thread must end, or with `anyones`, any.
  bool review(runtime::Client& client, uint64_t last, bool anyones);
  // Gives the place from which on all has been undone, unless another thread has ended it.
  std::optional<Position> end_generation();
  // Of the oldest step that may yet be undone.
  std::optional<uint64_t> first_open_epoch();
  // Raises what is due to this thread, or with `anyones`, to any.
  void raise(bool anyones);

 private:
  struct Entry {
    uint64_t id;
    uint64_t generation;
    std::shared_ptr<const Step> step;
    std::vector<std::weak_ptr<Data>> inputs, outputs;
    std::vector<std::pair<std::weak_ptr<Data>, std::weak_ptr<Data>>> copies;  // source, copy
    runtime::BufferPtr status;
    ProgramPtr program;
    FailurePtr failure;
    size_t first_undone = 0;
  };

  struct Incident {
    bool concerns_this_thread() const;

    FailurePtr failure;
    Position position;
    std::vector<Thread> threads;
  };

  Entry* find(uint64_t id);
  void open(const Entry& entry, int32_t code);
  // No check or collective from the op `first` on can be trusted.
  void spoil(const Entry& entry, size_t first);

  std::mutex mutex_;
  std::deque<Entry> entries_;
  uint64_t generation_ = 0;
  std::optional<Incident> open_;
  std::set<std::weak_ptr<Data>, std::owner_less<>> spoiled_;  // in this generation
  std::vector<Incident> unraised_;
};

}  // namespace podling::graph
