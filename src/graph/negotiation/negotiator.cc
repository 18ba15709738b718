#include "graph/negotiation/negotiator.h"

#include <algorithm>

#include "graph/hooks.h"
#include "graph/metrics.h"
#include "graph/negotiation/connection.h"
#include "graph/negotiation/views.h"
#include "hlo/ops/collective.h"

namespace podling::graph {
namespace {

// Longer than a step's own Python takes between two ops, as such a cut may cost a compile.
constexpr std::chrono::seconds kIdleTime{3};

bool communicates(const OpPtr& op) { return op->fragment.communicates; }

// Null if it needs all replicas, as does a loop whose collectives have several kinds of group.
const hlo::Groups* independent_groups(const Op& op) {
  const hlo::Groups* found = nullptr;
  for (const hlo::Instruction& it : op.fragment.instructions) {
    if (!it.operation->communicates) continue;
    const auto* groups = it.detail<hlo::Groups>();
    if (groups == nullptr || !groups->are_independent) return nullptr;
    if (found != nullptr && *found != *groups) return nullptr;
    found = groups;
  }
  return found;
}

hlo::Ints own_group(const hlo::Groups* groups, int64_t replica) {
  for (const hlo::Ints& group : groups != nullptr ? groups->members : std::vector<hlo::Ints>()) {
    if (std::ranges::count(group, replica) > 0) return group;
  }
  return {};
}

std::string describe(const Op& op) {
  return hlo::format("{} of {}", op.name, hlo::to_string(op.fragment.parameters.at(0)));
}

// The ops up to the end of so many collectives, or for none, up to the first.
size_t prefix_length(const std::vector<OpPtr>& ops, int64_t collectives) {
  auto end = std::ranges::find_if(ops, communicates);
  for (int64_t i = 0; i < collectives; ++i) end = std::find_if(end, ops.end(), communicates) + 1;
  return end - ops.begin();
}

}  // namespace

bool Negotiator::has_peers() const {
  return is_connected() && device_.group_->mode() == Mode::kReplicas &&
         device_.group_->replica_count() > 1;
}

bool Negotiator::is_needed() const { return device_.tape_.communicates() && has_peers(); }

Request Negotiator::request_of(Request::Kind kind) {
  const int64_t replica = device_.group_->partitions()[0];
  if (kind != Request::kLeave && !std::exchange(is_listening_, true)) {
    listen(replica, [this](const Response& response) { obey(response); });
  }
  return {kind, replica, device_.group_->replica_count(), generation_, runs_};
}

Request Negotiator::collectives(Request::Kind kind, bool is_shared) {
  Request request = request_of(kind);
  request.is_shared = is_shared;
  const Step& step = device_.tape_.step();
  std::ranges::copy(step.ancestry(), std::back_inserter(request.ancestry));
  request.views = shared_views(step);
  std::vector<const hlo::Groups*> seen;
  std::vector<uint64_t> tail;
  for (const OpPtr& op : step.ops) {
    tail.push_back(op->hash);
    if (!communicates(op)) continue;
    tail.clear();
    const hlo::Groups* groups = independent_groups(*op);
    const auto is_same = [&](const hlo::Groups* it) {
      return it == nullptr || (groups != nullptr && *it == *groups);
    };
    if (std::ranges::none_of(seen, is_same)) {
      seen.push_back(groups);
      request.needs.push_back(
          {std::ssize(request.collectives), own_group(groups, request.replica)});
    }
    request.collectives.push_back(static_cast<int64_t>(op->hash));
  }
  request.tail = static_cast<int64_t>(HashWords()(tail));
  return request;
}

Negotiator::Outcome Negotiator::run_collectives(Device::Recording& recording, Device::Cut cut) {
  Outcome outcome;
  while (!outcome.is_whole && is_needed()) {
    const bool is_own = !round_;  // else another thread has asked, or an interrupted call
    if (is_own) {
      send(collectives(Request::kCut, cut.is_shared));
      has_offered_ = false;
      round_ = std::make_shared<Round>();
      round_->what = describe(**std::ranges::find_if(recording.tape.step().ops, communicates));
      round_->cut = cut;
    }
    const std::shared_ptr<Round> round = round_;
    recording.lock.unlock();
    wait(round);
    if (is_own && round->started) outcome = {device_.await(*round->started), round->is_whole};
    recording.lock.lock();
  }
  return outcome;
}

void Negotiator::offer_if_idle() {
  const Device::Recording recording = device_.lock();
  const auto now = std::chrono::steady_clock::now();
  const std::pair position(recording.tape.epoch(), recording.tape.size());
  if (std::exchange(idle_position_, position) != position) {
    idle_since_ = now;
    if (std::exchange(has_offered_, false)) send(request_of(Request::kWithdraw));
  } else if (now - idle_since_ >= kIdleTime && !round_ && !has_offered_ && is_needed()) {
    has_offered_ = true;
    send(collectives(Request::kOffer, device_.flushing("peer").is_shared));
  }
}

void Negotiator::post(const TransferPtr& transfer, int64_t channel) {
  const Device::Recording recording = device_.lock();
  hlo::require(has_peers(),
               "{} needs another replica. Start them with torch_xla.launch or torchrun.",
               transfer->what);
  Request request = request_of(transfer->is_send ? Request::kSend : Request::kReceive);
  request.id = ++last_id_;
  request.peer = transfer->peer;
  request.channel = channel;
  const hlo::Type& type = transfer->data->type;
  request.type = hlo::product(type.shape) * 256 + static_cast<int64_t>(type.dtype);
  send(request);
  transfers_[request.id] = transfer;
}

void Negotiator::wait(const std::shared_ptr<Negotiation>& negotiation) {
  const auto show = [this](std::shared_ptr<Negotiation> it) {
    const std::scoped_lock lock(status_mutex_);
    awaited_ = std::move(it);
  };
  const std::shared_ptr<void> aside = hooks.step_aside();
  const Span span("wait");
  const Stopwatch stopwatch;
  show(negotiation);
  const std::shared_ptr<void> hide(nullptr, [&](void*) { show(nullptr); });
  while (negotiation->is_settled.wait_for(kInterruptInterval) != std::future_status::ready) {
    hooks.check_interrupt();
  }
  sample("NegotiationTime", stopwatch.nanoseconds());
  negotiation->is_settled.get();
}

void Negotiator::leave() {
  Device::Recording recording = device_.lock();
  if (!has_peers()) return;
  const std::map<int64_t, TransferPtr> open = transfers_;
  recording.lock.unlock();
  for (const auto& [id, transfer] : open) {
    if (transfer->is_send) wait(transfer);
  }
  device_.wait();
  recording.lock.lock();
  ++generation_;
  send(request_of(Request::kLeave));
}

std::pair<std::shared_ptr<Negotiation>, int64_t> Negotiator::status() {
  const std::scoped_lock lock(status_mutex_);
  return {awaited_, responses_};
}

// What is refused stays unsettled: the watchdog ends the job, and names every rank's line.
void Negotiator::obey(const Response& response) {
  const Device::Recording recording = device_.lock();
  ++responses_;
  std::shared_ptr<Negotiation> asked = round_;
  if (response.id != 0) asked = transfers_.at(response.id);
  if (asked) asked->response = response.kind;
  if (response.kind != Response::kRun && response.kind != Response::kTransfer) return;
  try {
    if (response.kind == Response::kRun) {
      run(response);
    } else {
      run(*transfers_.extract(response.id).mapped(), response.replicas);
    }
    if (asked) asked->settled.set_value();
  } catch (const std::exception&) {
    if (asked) asked->settled.set_exception(std::current_exception());
  }
}

void Negotiator::run(const Response& response) {
  const std::shared_ptr<Round> round = std::exchange(round_, nullptr);
  const Device::Cut cut = round ? round->cut : device_.flushing("peer");
  ++runs_;
  has_offered_ = false;

  Tape& tape = device_.tape_;
  const uint64_t epoch = tape.first_epoch();
  const bool is_whole =
      response.is_whole && std::ranges::count_if(tape.step().ops, communicates) == response.count;
  std::optional<Step> step =
      is_whole ? device_.take(cut.keeps_pins)
               : device_.prepare(tape.take_prefix(prefix_length(tape.step().ops, response.count)));
  device_.boundaries_.carry_over(epoch, tape.first_epoch());
  if (!step) return;
  if (!response.views.empty()) let_offsets_move(*step, response.views);
  if (!response.replicas.empty()) step->group = device_.group_->among(response.replicas);
  Device::Started started = device_.start(std::move(*step), is_whole ? cut.cause : "peer");
  if (!round) return;
  round->started = std::move(started);
  round->is_whole = is_whole;
}

void Negotiator::run(Transfer& transfer, const hlo::Ints& replicas) {
  const int64_t own = replicas[0] == device_.group_->partitions()[0] ? 0 : 1;
  const int64_t source = transfer.is_send ? own : 1 - own;
  const hlo::Type& type = transfer.data->type;
  const auto permute = [&](const hlo::Values& x) {
    return hlo::Values{hlo::collective_permute(x[0], {{source, 1 - source}})};
  };
  const auto received = std::make_shared<Data>(type);
  received->place(nullptr);
  // It comes before all that is still on the tape.
  const size_t position = device_.tape_.position() - device_.tape_.size();
  Step step{.inputs = {{.data = transfer.data}},
            .outputs = {{0, -1, received}},
            .group = device_.group_->among(replicas),
            .epoch = device_.tape_.first_epoch(),
            .replaced = {kNoRef},
            .positions = {position, position}};
  step.append(intern(hlo::write_fragment({type}, permute), "transfer"), std::array{~0});
  device_.executor_.submit(std::move(step), "transfer", /*may_split=*/false);
  transfer.peer = replicas[1 - own];
  transfer.data = transfer.is_send ? nullptr : received;
}

}  // namespace podling::graph
