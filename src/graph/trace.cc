#include "graph/trace.h"

#include <unistd.h>

#include <chrono>
#include <mutex>
#include <unordered_map>
#include <utility>

#include "graph/hooks.h"

namespace podling::graph {
namespace {

constexpr size_t kMostEvents = 1 << 20;
// Names that hold a step number would otherwise grow without end.
constexpr size_t kMostScopes = 1 << 16;

struct Log {
  std::mutex mutex;
  std::vector<Event> events;
  std::vector<std::string> scopes = {""};
  std::unordered_map<std::string, int32_t> scope_numbers = {{"", 0}};
};
Log& log = immortal<Log>();

thread_local int32_t current_scope = 0;

}  // namespace

Origin origin_of_op() { return {notes(kStacksOfOps) ? hooks.locate() : 0, current_scope}; }

void set_scope(const std::string& name) {
  noting |= kScopes;
  const std::scoped_lock lock(log.mutex);
  if (!log.scope_numbers.contains(name) && log.scopes.size() < kMostScopes) {
    log.scope_numbers[name] = static_cast<int32_t>(log.scopes.size());
    log.scopes.push_back(name);
  }
  const auto found = log.scope_numbers.find(name);
  current_scope = found == log.scope_numbers.end() ? 0 : found->second;
}

std::string scope_name(int32_t scope) {
  const std::scoped_lock lock(log.mutex);
  return log.scopes.at(scope);
}

int64_t now() {
  return std::chrono::nanoseconds(std::chrono::system_clock::now().time_since_epoch()).count();
}

void add_event(Event event) {
  if (!notes(kEvents)) return;
  event.duration = now() - event.start;
  event.thread = gettid();
  const std::scoped_lock lock(log.mutex);
  if (log.events.size() < kMostEvents) log.events.push_back(std::move(event));
}

std::vector<Event> take_events() {
  const std::scoped_lock lock(log.mutex);
  return std::exchange(log.events, {});
}

Span::Span(std::string_view kind, std::string_view detail, int64_t amount) {
  if (!notes(kEvents)) return;
  event_ = {std::string(kind), std::string(detail), amount, now(), 0, 0, hooks.locate()};
}

Span::~Span() {
  if (event_.start != 0) add_event(std::move(event_));
}

}  // namespace podling::graph
