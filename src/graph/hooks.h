// What this layer tells or asks of the layers above. None is called with an engine lock held.
#pragma once

#include <chrono>
#include <functional>
#include <memory>

#include "graph/cache.h"

namespace podling::graph {

struct Recipe;

inline constexpr std::chrono::milliseconds kInterruptInterval{50};

struct Hooks {
  // Waits call it at each kInterruptInterval. It throws to end the wait.
  std::function<void()> check_interrupt = [] {};
  // Waits keep its result for as long as they last. It lets go of any lock of the caller's that a
  // device's thread may need.
  std::function<std::shared_ptr<void>()> step_aside = [] { return nullptr; };
  // A number for the calling thread's stack.
  std::function<int32_t()> locate = [] { return 0; };
  // On the thread that has cut a step which must be compiled. It calls `wait`, which returns once
  // that step has run.
  std::function<void(std::shared_ptr<Recipe>, std::function<void()> wait)> on_compile;
  // On the thread that is about to record the first op of a round, once the last has been cut.
  std::function<void()> on_round;
  // Before a thread raises a failure: from this place on, the device's tensors have not changed.
  std::function<void(int device, uint64_t epoch, size_t op)> on_undo;
  // On a device's own thread, before a program that others take part in first runs, as the
  // device's n-th launch. It returns once they are known to run the same.
  std::function<void(int device, uint64_t n)> admit;
};

inline Hooks& hooks = immortal<Hooks>();

}  // namespace podling::graph
