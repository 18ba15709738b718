#include "graph/execution/progress.h"

#include "graph/hooks.h"

namespace podling::graph {
namespace {

constexpr size_t kKeptLaunches = 1024;

}  // namespace

uint64_t Progress::begin_step() {
  const std::scoped_lock lock(mutex_);
  unfinished_.insert(++last_step_);
  return last_step_;
}

void Progress::finish_step(uint64_t step) {
  const std::scoped_lock lock(mutex_);
  unfinished_.erase(step);
  finished_.notify_all();
}

uint64_t Progress::add_launch(CollectiveLaunch launch) {
  const std::scoped_lock lock(mutex_);
  if (launches_.size() == kKeptLaunches) launches_.pop_front();
  launches_.push_back(launch);
  return ++launch_count_;
}

DeviceStatus Progress::status(uint64_t known) {
  const std::scoped_lock lock(mutex_);
  const auto wanted = static_cast<ptrdiff_t>(std::min(launch_count_ - known, launches_.size()));
  return {launch_count_, {launches_.end() - wanted, launches_.end()}, waiters_ > 0};
}

uint64_t Progress::last_step() {
  const std::scoped_lock lock(mutex_);
  return last_step_;
}

bool Progress::idle() {
  const std::scoped_lock lock(mutex_);
  return unfinished_.empty();
}

void Progress::wait(uint64_t step) {
  const auto reached = [&] { return unfinished_.empty() || *unfinished_.begin() > step; };
  if (const std::scoped_lock lock(mutex_); reached()) return;
  const std::shared_ptr<void> aside = hooks.step_aside();
  std::unique_lock lock(mutex_);
  ++waiters_;
  const std::shared_ptr<void> leave(nullptr, [this](void*) { --waiters_; });
  while (!finished_.wait_for(lock, kInterruptInterval, reached)) {
    lock.unlock();
    hooks.check_interrupt();
    lock.lock();
  }
}

}  // namespace podling::graph
