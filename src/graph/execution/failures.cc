#include "graph/execution/failures.h"

#include <algorithm>
#include <cstring>

#include "graph/program/undo.h"

namespace podling::graph {
namespace {

int32_t read_status(runtime::Client& client, const runtime::BufferPtr& buffer) {
  int32_t code = 0;
  if (buffer)
    std::memcpy(&code, client.download(*buffer, {hlo::kI32, {}}).bytes.get(), sizeof code);
  return code;
}

std::weak_ptr<Data> whole(const DataPtr& data) {
  return data && data->row.stack ? data->row.stack : data;
}

// The op that has the step's n-th check, and its site.
std::pair<size_t, Step::CheckSite> find_check(const Step& step, size_t n) {
  auto site = step.check_sites.begin();
  for (size_t op = 0;; ++op) {
    const size_t count = step.ops.at(op)->fragment.checks.size();
    if (n < count) return {op, *site};
    n -= count;
    if (count > 0) ++site;
  }
}

}  // namespace

bool FailureLog::Incident::concerns_this_thread() const {
  return std::ranges::all_of(threads, &Thread::expired) ||
         std::ranges::any_of(threads, [](const Thread& it) { return it.lock() == this_thread(); });
}

uint64_t FailureLog::add_step(uint64_t id, std::shared_ptr<const Step> step) {
  Entry entry{.id = id, .step = std::move(step)};
  entry.inputs.reserve(entry.step->inputs.size());
  entry.outputs.reserve(entry.step->outputs.size());
  for (const Step::Input& input : entry.step->inputs) entry.inputs.push_back(whole(input.data));
  for (const DataPtr& copy : entry.step->copies) {
    for (const DataPtr& part : copy->parts()) entry.copies.emplace_back(whole(part), copy);
  }
  for (const Step::Output& output : entry.step->outputs) entry.outputs.emplace_back(output.data);
  const std::scoped_lock lock(mutex_);
  entry.generation = generation_;
  if (open_) spoil(entry, 0);
  entries_.push_back(std::move(entry));
  return generation_;
}

FailureLog::Entry* FailureLog::find(uint64_t id) {
  const auto found = std::ranges::find(entries_, id, &Entry::id);
  return found == entries_.end() ? nullptr : &*found;
}

void FailureLog::add_status(uint64_t id, runtime::BufferPtr status, ProgramPtr program) {
  const std::scoped_lock lock(mutex_);
  Entry& entry = *find(id);
  entry.status = std::move(status);
  entry.program = std::move(program);
}

void FailureLog::add_failure(uint64_t id, FailurePtr failure, size_t first_undone) {
  const std::scoped_lock lock(mutex_);
  Entry& entry = *find(id);
  entry.failure = std::move(failure);
  entry.first_undone = first_undone;
}

void FailureLog::spoil(const Entry& entry, size_t first) {
  const Step& step = *entry.step;
  const auto lose = [&](const std::weak_ptr<Data>& it) {
    spoiled_.insert(it);
    if (const DataPtr data = it.lock()) data->fail(open_.value().failure);
  };
  for (const auto& [source, copy] : entry.copies) {
    if (spoiled_.contains(source)) lose(copy);
  }
  std::vector<bool> inputs;
  inputs.reserve(entry.inputs.size());
  for (const std::weak_ptr<Data>& input : entry.inputs) inputs.push_back(spoiled_.contains(input));
  const std::vector<bool> slots = step.descendants(inputs, [&](size_t op) {
    const hlo::Fragment& fragment = step.ops[op]->fragment;
    return op >= first && (fragment.communicates || !fragment.checks.empty());
  });
  for (size_t i = 0; i < step.outputs.size(); ++i) {
    const Step::Output& output = step.outputs[i];
    const auto [earlier, to_input] = output.undo;
    const bool is_restored =
        to_input ? !inputs[output.alias] : earlier != kNoRef && !slots[earlier];
    if (slots[output.slot] && !is_restored) lose(entry.outputs[i]);
  }
  std::ranges::copy(step.writers, std::back_inserter(open_.value().threads));
}

void FailureLog::open(const Entry& entry, int32_t code) {
  const Step& step = *entry.step;
  const Status status{code};
  if (entry.failure) {
    open_ = {entry.failure, {step.epoch, step.position(entry.first_undone)}, step.writers};
  } else if (status.check() >= 0) {
    const auto [op, site] = find_check(step, status.check());
    const std::string& message = entry.program->assertions.at(status.check()).message;
    open_ = {std::make_shared<Failure>(status.kind(), message),
             {step.epoch, site.position},
             {site.thread}};
    spoil(entry, op);
  } else {
    const char* message = status.kind() == Failure::kIndexError
                              ? "an index is out of range on another replica, which names the op"
                              : "a step has failed on another replica, which says why";
    open_ = {std::make_shared<Failure>(status.kind(), message),
             {step.epoch, step.position(first_exchange(step))}};
    spoil(entry, first_exchange(step));
  }
  for (const Entry& later : entries_) {
    if (later.id > entry.id) spoil(later, 0);
  }
}

bool FailureLog::review(runtime::Client& client, uint64_t last, bool anyones) {
  std::unique_lock lock(mutex_);
  while (!entries_.empty() && entries_.front().id <= last) {
    // It stays in the log meanwhile, so that no other thread takes its results for good.
    const uint64_t id = entries_.front().id;
    const runtime::BufferPtr buffer = entries_.front().failure ? nullptr : entries_.front().status;
    lock.unlock();
    const int32_t status = read_status(client, buffer);
    lock.lock();
    const Entry* entry = find(id);
    if (entry == nullptr) continue;
    if ((status != 0 || entry->failure) && entry->generation == generation_ && !open_) {
      open(*entry, status);
    }
    entries_.pop_front();
  }
  return open_ && (anyones || open_->concerns_this_thread());
}

std::optional<Position> FailureLog::end_generation() {
  const std::scoped_lock lock(mutex_);
  if (!open_) return std::nullopt;
  ++generation_;
  spoiled_.clear();
  unraised_.push_back(*open_);
  open_.reset();
  return unraised_.back().position;
}

std::optional<uint64_t> FailureLog::first_open_epoch() {
  const std::scoped_lock lock(mutex_);
  if (open_) return open_->position.epoch;
  return entries_.empty() ? std::nullopt : std::optional(entries_.front().step->epoch);
}

void FailureLog::raise(bool anyones) {
  const std::scoped_lock lock(mutex_);
  const auto due = std::ranges::find_if(
      unraised_, [&](const Incident& it) { return anyones || it.concerns_this_thread(); });
  if (due == unraised_.end()) return;
  const FailurePtr failure = due->failure;
  std::erase_if(due->threads,
                [](const Thread& it) { return it.expired() || it.lock() == this_thread(); });
  if (anyones || due->threads.empty()) unraised_.erase(due);
  throw *failure;
}

}  // namespace podling::graph
