// Where in the user's program ops come from, and when the engine did what.
#pragma once

#include <atomic>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace podling::graph {

// Both are 0 if unknown.
struct Origin {
  int32_t stack = 0;  // as Hooks::locate numbers them
  int32_t scope = 0;

  bool operator==(const Origin&) const = default;
};

struct Event {
  std::string kind;
  std::string detail;
  int64_t amount = 0;
  // In nanoseconds; `start` since the epoch.
  int64_t start = 0;
  int64_t duration = 0;
  int32_t thread = 0;
  int32_t stack = 0;
};

enum Noting : uint8_t { kScopes = 1, kEvents = 2, kStacksOfOps = 4 };
// Without any, diagnostics cost each op one load.
inline std::atomic<uint8_t> noting = 0;
inline bool notes(Noting what) { return (noting.load(std::memory_order_relaxed) & what) != 0; }

// Of the op that this thread is about to record. It may wait for Python: hold no engine lock.
Origin origin_of_op();

// Names the ops that this thread records from now on; "" names none.
void set_scope(const std::string& name);
std::string scope_name(int32_t scope);

int64_t now();
// Ends now, on this thread. It is dropped unless events are noted, or if a million are waiting.
void add_event(Event event);
std::vector<Event> take_events();

// An event, with its stack, that lasts as long as this does. It may wait for Python.
class Span {
 public:
  explicit Span(std::string_view kind, std::string_view detail = {}, int64_t amount = 0);
  ~Span();
  Span(const Span&) = delete;
  Span& operator=(const Span&) = delete;

 private:
  Event event_;
};

}  // namespace podling::graph
