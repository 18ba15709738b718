#pragma once

#include <thread>

#include "graph/progress.h"

namespace podling::graph {

// Compiles and launches one device's steps, in order, on a thread of its own. The recording thread
// thus pays for neither, and can be interrupted while XLA compiles.
class Executor {
 public:
  explicit Executor(int device);
  ~Executor();
  Executor(const Executor&) = delete;
  Executor& operator=(const Executor&) = delete;

  struct Submitted {
    // The step that the caller should wait for before it records more: this one if it must be
    // compiled, else the one that keeps the number in flight bounded.
    uint64_t wait_for = 0;
    RecipePtr recipe;  // null unless it must be compiled
  };
  Submitted submit(Step step, const char* cause);

  Progress& progress() { return progress_; }

 private:
  struct Job {
    uint64_t id;
    Step step;
    // It has the first of these, or the others.
    ProgramPtr program;
    RecipePtr recipe;
    std::shared_ptr<const Offsets> offsets;
  };

  void work();
  void run(const Job& job);
  FailurePtr attempt(const Job& job, const std::vector<bool>& only);
  void salvage(const Job& job, const FailurePtr& failure);
  void give_up(const std::vector<std::weak_ptr<Data>>& outputs, const FailurePtr& failure);
  void launch(const Job& job, const ProgramPtr& program, bool donate, runtime::OnDone done);
  runtime::Buffers buffers_of(const Step::Input& input, const Team& team);

  int device_;
  Progress progress_;
  ProgramCache programs_;
  std::unique_ptr<OffsetHistory> history_;
  Cache<std::array<uint64_t, 4>, runtime::Buffers> scalars_;

  std::mutex mutex_;
  std::condition_variable queued_;
  std::deque<Job> jobs_;
  bool stopping_ = false;
  std::thread worker_;
};

// The buffers of `data`, which is uploaded now if it is still on the host.
runtime::Buffers resident(Data& data, const Team& team);

}  // namespace podling::graph
