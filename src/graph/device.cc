#include "graph/device.h"

#include "graph/metrics.h"

namespace podling::graph {

Device::Recording Device::record(bool begins_step) {
  Recording recording = lock();
  const bool fires = begins_step && armed();
  if (!fires && !tape_.full()) return recording;
  cut(std::move(recording), /*keep_pins=*/fires);
  return lock();
}

// The pins make the armed cut yield what a cut right now would, gradients above all. A loop that
// reads its loss only now and then thus has one program, not two.
void Device::arm() {
  const Recording recording = lock();
  if (tape_.empty()) return;
  tape_.pin_live_values();
  armed_ = true;
}

void Device::cut(Recording recording, bool keep_pins) {
  armed_ = false;
  Step step = tape_.take(keep_pins);
  const bool matters = !step.outputs.empty() || step.has_checks;
  const uint64_t wait_for = matters ? executor_.submit(std::move(step)) : 0;
  recording.lock.unlock();
  executor_.progress().wait(wait_for);
  executor_.progress().raise_complaint(client_);
}

void Device::sync() {
  cut(lock());
  executor_.progress().raise_failure();
}

void Device::wait() {
  Progress& progress = executor_.progress();
  progress.wait(progress.last_step());
  progress.raise_complaint(client_);
  progress.raise_failure();
}

DataPtr Device::data(const Value& value) {
  const Recording recording = lock();
  return value.data;
}

runtime::HostArray Device::read(const ValuePtr& value) {
  if (Recording recording = lock(); !value->data) cut(std::move(recording));
  const DataPtr data = this->data(*value);
  hlo::require(data != nullptr, "a tensor is pending on another tape");
  executor_.progress().wait(data->step);
  executor_.progress().raise_complaint(client_);
  if (const FailurePtr failure = data->failure()) failure->raise();
  if (runtime::HostArray host = data->host(); host.bytes) return host;

  const Stopwatch stopwatch;
  runtime::HostArray host = client_.download(*data->buffer(), data->type);
  stopwatch.sample("TransferFromDeviceTime");
  return host;
}

}  // namespace podling::graph
