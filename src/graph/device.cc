#include "graph/device.h"

#include "graph/metrics.h"

namespace podling::graph {
namespace {

// Each peek computes its ancestors anew, so a chain of reads would take quadratic time.
constexpr size_t kMostPeeks = 8;

}  // namespace

Device::Device(runtime::Client& client, int index, Mode mode)
    : client_(client), index_(index), team_(std::make_shared<Team>(client, index, mode)) {}

void Device::set_mode(Mode mode) {
  sync();
  wait();
  const Recording recording = lock();
  team_ = std::make_shared<Team>(client_, index_, mode);
}

TeamPtr Device::team() {
  const Recording recording = lock();
  return team_;
}

Device::Recording Device::record(bool begins_step) {
  Recording recording = lock();
  const bool fires = begins_step && armed();
  if (!fires && !tape_.full()) return recording;
  if (fires) armed_ = false;
  cut(std::move(recording), /*keep_pins=*/fires);
  return lock();
}

// The pins make the armed cut yield what a cut right now would, gradients above all. A loop that
// reads its loss only now and then thus has one program, not two.
void Device::arm() {
  const Recording recording = lock();
  reads_cut_ = false;
  if (tape_.empty()) return;
  tape_.pin_live_values();
  armed_ = true;
}

// On the other replicas the armed cut still fires, and what they record until then goes before it.
void Device::flush(Recording recording) {
  if (team_->mode() != Mode::kReplicas) armed_ = false;
  cut(std::move(recording));
}

void Device::cut(Recording recording, bool keep_pins) {
  Step step = tape_.take(keep_pins);
  step.team = team_;
  peeked_.clear();
  // Only a partitioned program can split a result.
  for (const Step::Output& output : step.outputs) {
    if (!team_->partitioned()) output.data->place(nullptr);
  }
  const bool matters = !step.outputs.empty() || step.has_checks || step.communicates;
  const uint64_t wait_for = matters ? executor_.submit(std::move(step)) : 0;
  recording.lock.unlock();
  executor_.progress().wait(wait_for);
  executor_.progress().raise_complaint(client_);
}

void Device::sync() {
  Recording recording = lock();
  armed_ = reads_cut_ = false;
  cut(std::move(recording));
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

// One rank's print(loss) must not change the programs that it runs together with the others.
DataPtr Device::peek(Ref slot) {
  if (team_->mode() != Mode::kReplicas) return nullptr;
  if (const auto known = peeked_.find(slot); known != peeked_.end()) return known->second;
  reads_cut_ = !tape_.communicates() && (reads_cut_ || peeked_.size() >= kMostPeeks);
  if (reads_cut_) return nullptr;
  Step step = tape_.ancestors(slot);
  if (step.communicates) return nullptr;
  step.team = team_;
  peeked_[slot] = step.outputs[0].data;
  executor_.submit(std::move(step));
  return peeked_[slot];
}

DataPtr Device::compute(const ValuePtr& value) {
  DataPtr data;
  if (Recording recording = lock(); !value->data) {
    hlo::require(value->epoch == tape_.epoch(), "a tensor is pending on another tape");
    data = peek(value->ref);
    if (!data) flush(std::move(recording));
  }
  if (!data) data = this->data(*value);
  executor_.progress().wait(data->step);
  executor_.progress().raise_complaint(client_);
  if (const FailurePtr failure = data->failure()) failure->raise();
  return data;
}

runtime::HostArray Device::read(const ValuePtr& value) {
  const DataPtr data = compute(value);
  if (runtime::HostArray host = data->host(); host.bytes) return host;
  const hlo::ShardingPtr sharding = data->sharding().value_or(nullptr);
  const TeamPtr team = this->team();
  if (!team->holds_all(sharding)) {
    // Other hosts hold some of it, so all of them must read it together.
    const hlo::ShardingPtr everywhere =
        hlo::intern({sharding->mesh, std::vector<hlo::Ints>(sharding->axes.size())});
    Recording recording = lock();
    const ValuePtr gathered =
        tape_.hold(tape_.append(constraint(data->type, everywhere), std::array{tape_.use(value)}));
    recording.lock.unlock();
    return read(gathered);
  }

  const Stopwatch stopwatch;
  runtime::HostArray host = team->download(data->buffers(), data->type, sharding);
  stopwatch.sample("TransferFromDeviceTime");
  return host;
}

}  // namespace podling::graph
