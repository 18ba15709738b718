#include "graph/device.h"

#include "graph/hooks.h"
#include "graph/metrics.h"
#include "graph/negotiation/negotiator.h"

namespace podling::graph {
namespace {

// Each peek computes its ancestors anew, so a chain of reads would take quadratic time.
constexpr size_t kMostPeeks = 8;

// The tape of the whole region that this thread has last left. It is cut after that.
thread_local uint64_t whole_epoch = 0;

}  // namespace

Device::Device(runtime::Client& client, int index, Mode mode)
    : client_(client),
      index_(index),
      group_(std::make_shared<DeviceGroup>(client, index, mode)),
      executor_(index),
      negotiator_(std::make_unique<Negotiator>(*this)) {}

Device::~Device() = default;

void Device::set_mode(Mode mode) {
  // Weights that are yet to be drawn may fit only once they are split.
  if (mode != Mode::kSpmd || index_ != 0 || group()->target().calls_host) sync();
  wait();
  const Recording recording = lock();
  group_ = std::make_shared<DeviceGroup>(client_, index_, mode);
}

DeviceGroupPtr Device::group() {
  const Recording recording = lock();
  return group_;
}

Device::Recording Device::record(const Role& role) {
  const Origin origin = noting.load(std::memory_order_relaxed) != 0 ? origin_of_op() : Origin();
  Recording recording = lock();
  const uint64_t epoch = tape_.first_epoch();
  const auto boundary =
      region_ || tape_.in_segment() ? std::nullopt : boundaries_.before(role, epoch);
  if (boundary || (tape_.full() && !(region_ && region_->whole))) {
    if (!boundary || boundary->needs_cut) {
      cut({std::move(recording.lock), tape_}, boundary ? Cut{boundary->cause, boundary->keeps_pins}
                                                       : Cut{.cause = "full", .is_shared = false});
    } else {
      recording.lock.unlock();
    }
    if (boundary && hooks.on_round) hooks.on_round();
    recording.lock = std::unique_lock(mutex_);
    boundaries_.carry_over(epoch, tape_.first_epoch());
  }
  tape_.set_origin(origin);
  if (role.pass == Role::kForward) tape_.note_differentiated();
  if (role.pass == Role::kBackward || role.pass == Role::kLastBackward) tape_.note_training();
  return recording;
}

void Device::set_region(std::optional<Region> region) {
  const Recording recording = lock();
  if (region_ && region_->whole) whole_epoch = tape_.first_epoch();
  region_ = std::move(region);
}

uint64_t Device::take_digest() {
  const Recording recording = lock();
  return std::exchange(digest_, 0);
}

void Device::require_cuttable() const {
  if (!region_ || !region_->whole || tape_.empty()) return;
  hlo::fail(
      "torch_xla.compile: '{}' has full_graph=True, but this line needs the value of a "
      "tensor that it computes. Move the read outside, or drop full_graph.",
      region_->name);
}

void Device::begin_optimizer_step() {
  const Recording recording = lock();
  boundaries_.begin_optimizer_step();
  tape_.note_training();
}

// The pins make the later cut yield what a cut right now would, gradients above all. A loop that
// reads its loss only now and then thus has one program, not two.
void Device::end_optimizer_step() {
  const Recording recording = lock();
  reads_cut_ = false;
  tape_.pin_live_values();
  boundaries_.end_optimizer_step(tape_.empty() ? 0 : tape_.first_epoch());
}

Position Device::position() {
  const Recording recording = lock();
  return {tape_.first_epoch(), tape_.position()};
}

uint64_t Device::first_open_epoch() {
  const Recording recording = lock();
  return executor_.failures().first_open_epoch().value_or(tape_.first_epoch());
}

// After an optimizer's step, all replicas cut before their next collective.
Device::Cut Device::flushing(const char* cause) const {
  const bool ends_round =
      group_->mode() == Mode::kReplicas && boundaries_.follows_optimizer_step(tape_.first_epoch());
  return {.cause = cause, .keeps_pins = ends_round, .is_shared = ends_round};
}

// The other replicas' round goes on, and this one's next tape must end where theirs does.
void Device::flush(Recording recording, const char* cause) {
  const uint64_t epoch = tape_.first_epoch();
  const bool is_replica = group_->mode() == Mode::kReplicas;
  cut(std::move(recording), flushing(cause));
  if (!is_replica) return;
  const Recording next = lock();
  boundaries_.carry_over(epoch, tape_.first_epoch());
}

std::optional<Step> Device::take(bool keep_pins) {
  return prepare(tape_.take(keep_pins, group_->large_logits_count()));
}

std::optional<Step> Device::prepare(Step step) {
  step.group = group_;
  peeked_.clear();
  // Only a partitioned program can split a result.
  for (const Step::Output& output : step.outputs) {
    if (!group_->partitioned()) output.data->place(nullptr);
  }
  if (step.outputs.empty() && step.check_sites.empty() && !step.communicates) return std::nullopt;
  return stacks_.prepare(std::move(step));
}

void Device::cut(Recording recording, Cut cut) {
  require_cuttable();
  auto [waited_for, is_done] = negotiator_->run_collectives(recording, cut);
  std::optional<Step> step = is_done ? std::nullopt : take(cut.keeps_pins);
  std::optional<Started> started;
  if (step) started = start(std::move(*step), cut.cause);
  recording.lock.unlock();
  raise_failure(started ? await(*started) : waited_for);
}

void Device::raise_failure(uint64_t last_step, bool anyones) {
  FailureLog& failures = executor_.failures();
  if (failures.review(client_, last_step, anyones)) {
    // What has been recorded since would not have been, had the op itself raised.
    Recording recording = lock();
    const bool keeps_pins = boundaries_.follows_optimizer_step(tape_.first_epoch());
    negotiator_->run_collectives(recording, {"failure", keeps_pins});
    if (std::optional<Step> step = take(keeps_pins)) {
      executor_.submit(std::move(*step), "failure", /*may_split=*/false);
    }
    boundaries_.reset();
    const std::optional<Position> position = failures.end_generation();
    recording.lock.unlock();
    executor_.progress().wait(executor_.progress().last_step());
    if (position && hooks.on_undo) hooks.on_undo(index_, position->epoch, position->op);
  }
  failures.raise(anyones);
}

Device::Started Device::start(Step step, const char* cause) {
  if (region_ && !step.is_peek) digest_ = HashWords()(std::array{digest_, HashWords()(step.code)});
  const auto op_count = std::ssize(step.ops);
  const bool may_split = step.epoch != whole_epoch;
  return {executor_.submit(std::move(step), cause, may_split), cause, op_count,
          region_ ? region_->name : ""};
}

uint64_t Device::await(const Started& started) {
  const auto& [parts, cause, op_count, region] = started;
  const Span span("cut", cause, op_count);
  uint64_t waited_for = 0;
  for (const Executor::Submitted& part : parts) {
    RecipePtr recipe = part.recipe;
    if (part.late_recipe.valid()) {
      executor_.progress().wait(part.wait_for - 1);
      const std::shared_ptr<void> aside = hooks.step_aside();
      recipe = part.late_recipe.get();
    }
    const auto wait = [&] { executor_.progress().wait(part.wait_for); };
    if (recipe) recipe->region = region;
    if (recipe && hooks.on_compile) {
      hooks.on_compile(recipe, wait);
    } else {
      wait();
    }
    waited_for = std::max(waited_for, part.wait_for);
  }
  return waited_for;
}

void Device::sync() {
  Recording recording = lock();
  reads_cut_ = false;
  boundaries_.reset();
  cut(std::move(recording), {"sync"});
}

void Device::wait() {
  const Span span("wait");
  const uint64_t last = executor_.progress().last_step();
  executor_.progress().wait(last);
  raise_failure(last);
}

void Device::finish() {
  if (Recording recording = lock(); tape_.has_checks() || negotiator_->is_needed()) {
    region_.reset();
    cut(std::move(recording), {"exit", boundaries_.follows_optimizer_step(tape_.first_epoch())});
  }
  wait();
  raise_failure(0, /*anyones=*/true);
}

DataPtr Device::data(const Value& value) {
  const Recording recording = lock();
  return value.data;
}

// One rank's print(loss) must not change the programs that it runs together with the others.
DataPtr Device::peek(Recording& recording, Ref slot) {
  if (group_->mode() != Mode::kReplicas) return nullptr;
  if (const auto known = peeked_.find(slot); known != peeked_.end()) return known->second;
  reads_cut_ = !tape_.communicates() && (reads_cut_ || peeked_.size() >= kMostPeeks);
  if (reads_cut_ || (tape_.communicates() && flushing("read").is_shared)) return nullptr;
  Step step = tape_.ancestors(slot);
  step.group = group_;
  if (step.communicates) return nullptr;
  require_cuttable();
  DataPtr data = peeked_[slot] = step.outputs[0].data;
  const Started started = start(std::move(step), "peek");
  recording.lock.unlock();
  await(started);
  return data;
}

DataPtr Device::compute(const ValuePtr& value) {
  DataPtr data;
  if (Recording recording = lock(); !value->data) {
    hlo::require(value->epoch == tape_.epoch(), "a tensor is pending on another tape");
    value->wanted = true;
    data = peek(recording, value->ref);
    if (!data && negotiator_->is_needed()) {
      require_cuttable();
      negotiator_->run_collectives(recording, flushing("read"));
      data = value->data ? value->data : peek(recording, value->ref);
    }
    if (!data) flush(std::move(recording), "read");
  }
  if (!data) data = this->data(*value);
  executor_.progress().wait(data->whole().step);
  raise_failure(data->whole().step);
  if (const FailurePtr failure = data->failure()) failure->refuse();
  return data;
}

runtime::HostArray Device::read(const ValuePtr& value) {
  const DataPtr data = compute(value);
  if (runtime::HostArray host = data->host(); host.bytes) return host;
  const hlo::ShardingPtr sharding = data->sharding().value_or(nullptr);
  const DeviceGroupPtr group = this->group();
  if (!group->holds_all(sharding)) {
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
  runtime::Buffers buffers = data->buffers();
  if (buffers.empty()) buffers = resident(*data, *group);
  runtime::HostArray host = group->download(buffers, data->type, sharding);
  stopwatch.sample("TransferFromDeviceTime", host.type.bytes());
  sample("InboundData", static_cast<double>(host.type.bytes()));
  return host;
}

}  // namespace podling::graph
