#pragma once

#include <future>
#include <thread>

#include "graph/execution/failures.h"
#include "graph/execution/progress.h"
#include "graph/program/offsets.h"
#include "graph/program/program_cache.h"
#include "graph/program/splitter.h"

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
    // In its place, for a part whose inputs' shardings are known only once the part before has a
    // program. It is ready soon after that part has run.
    std::shared_future<RecipePtr> late_recipe;
  };
  // One for each program that the step runs as, in order. See splitter.h.
  std::vector<Submitted> submit(Step step, const char* cause, bool may_split = true);

  Progress& progress() { return progress_; }
  FailureLog& failures() { return failures_; }

 private:
  struct Job {
    uint64_t id;  // 0 for what is saved from a failed step
    uint64_t generation;
    std::shared_ptr<Step> step;
    // It has the first of these, or the others.
    ProgramPtr program;
    RecipePtr recipe;
    std::shared_ptr<const Offsets> offsets;
    // If set, this gives it its program or its recipe, when its turn has come.
    std::function<void(Job&)> look_up;
  };

  // Takes the step's program, or null.
  void submit_parts(Step step, ProgramPtr program, const char* cause, bool may_split,
                    std::vector<Submitted>& submitted);
  Submitted enqueue(Step step, ProgramPtr program, const char* cause, bool is_later_part);
  void work();
  void run(const Job& job);
  FailurePtr attempt(const Job& job);
  void recover(const Job& job, const FailurePtr& failure);
  void bisect(const Job& job, const FailurePtr& failure);
  void launch(const Job& job, const ProgramPtr& program, bool donate, runtime::OnDone done);
  runtime::Buffers status_before(const Job& job);
  runtime::Buffers buffers_of(const Step::Input& input, const DeviceGroup& group);

  int device_;
  Progress progress_;
  FailureLog failures_;
  ProgramCache programs_;
  OffsetHistory history_;
  Splitter splitter_;
  // The last parts of the steps in flight, oldest first. One running and one queued behind it keep
  // a device busy; more only hold memory.
  std::array<uint64_t, 2> in_flight_ = {};
  Cache<std::array<uint64_t, 4>, runtime::Buffers> scalars_;
  // Of the last program that had one.
  runtime::Buffers status_;
  uint64_t status_generation_ = 0;
  std::optional<uint64_t> failed_generation_;  // the last in which a program did not run

  std::mutex mutex_;
  std::condition_variable queued_;
  std::deque<Job> jobs_;
  bool stopping_ = false;
  std::thread worker_;
};

// The buffers of `data`, which is uploaded or copied now if that is yet to be done. Those of a row
// are a new copy.
runtime::Buffers resident(Data& data, const DeviceGroup& group);

}  // namespace podling::graph
