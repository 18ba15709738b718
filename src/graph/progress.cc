#include "graph/progress.h"

#include <chrono>
#include <cstring>
#include <utility>

namespace podling::graph {
namespace {

constexpr std::chrono::milliseconds kInterruptInterval{50};
constexpr size_t kKeptFingerprints = 1024;

auto& interrupt_check = immortal<std::function<void()>>();

}  // namespace

void set_interrupt_check(std::function<void()> check) { interrupt_check = std::move(check); }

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

void Progress::add_status(uint64_t step, runtime::BufferPtr status, ProgramPtr program) {
  const std::scoped_lock lock(mutex_);
  statuses_.push_back({step, std::move(status), std::move(program)});
}

void Progress::add_failure(FailurePtr failure) {
  const std::scoped_lock lock(mutex_);
  if (!failure_ || failure_->raised) failure_ = std::move(failure);
}

void Progress::add_fingerprint(uint64_t fingerprint) {
  const std::scoped_lock lock(mutex_);
  if (fingerprints_.size() == kKeptFingerprints) fingerprints_.pop_front();
  fingerprints_.push_back(fingerprint);
}

std::vector<uint64_t> Progress::fingerprints() {
  const std::scoped_lock lock(mutex_);
  return {fingerprints_.begin(), fingerprints_.end()};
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
  std::unique_lock lock(mutex_);
  while (!finished_.wait_for(lock, kInterruptInterval, reached)) {
    lock.unlock();
    if (interrupt_check) interrupt_check();
    lock.lock();
  }
}

void Progress::raise_complaint(runtime::Client& client) {
  std::vector<Status> finished;
  {
    const std::scoped_lock lock(mutex_);
    for (; !statuses_.empty() && !unfinished_.contains(statuses_.front().step);
         statuses_.pop_front()) {
      finished.push_back(std::move(statuses_.front()));
    }
  }
  for (const Status& status : finished) {
    int32_t code = 0;
    try {
      std::memcpy(&code, client.download(*status.buffer, {hlo::kI32, {}}).bytes.get(), sizeof code);
    } catch (const hlo::Error&) {
      continue;  // the program failed, which its results report
    }
    if (code != 0) throw CheckFailed(status.program->complaints.at(code - 1));
  }
}

void Progress::raise_failure() {
  std::unique_lock lock(mutex_);
  const FailurePtr failure = std::exchange(failure_, nullptr);
  lock.unlock();
  if (failure && !failure->raised) failure->raise();
}

}  // namespace podling::graph
