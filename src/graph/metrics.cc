#include "graph/metrics.h"

#include <mutex>

#include "graph/cache.h"
#include "graph/trace.h"

namespace podling::graph {
namespace {

constexpr size_t kKeptSamples = 1024;

struct Store {
  std::mutex mutex;
  std::map<std::string, int64_t, std::less<>> counters;
  std::map<std::string, Metric, std::less<>> metrics;
};

// Not inside the template, where each instantiation would have a store of its own.
Store& the_store() {
  static auto& store = immortal<Store>();
  return store;
}

template <typename Use>
auto with_store(Use use) {
  Store& store = the_store();
  const std::scoped_lock lock(store.mutex);
  return use(store);
}

}  // namespace

void count(std::string_view counter) {
  with_store([&](Store& store) { ++store.counters[std::string(counter)]; });
}

void sample(std::string_view metric, double value) {
  const std::chrono::duration<double> now = std::chrono::system_clock::now().time_since_epoch();
  with_store([&](Store& store) {
    Metric& entry = store.metrics[std::string(metric)];
    ++entry.count;
    entry.sum += value;
    if (entry.samples.size() == kKeptSamples) entry.samples.pop_front();
    entry.samples.emplace_back(now.count(), value);
  });
}

std::map<std::string, int64_t, std::less<>> counters() {
  return with_store([](Store& store) { return store.counters; });
}

std::map<std::string, Metric, std::less<>> metrics() {
  return with_store([](Store& store) { return store.metrics; });
}

void clear_counters() {
  with_store([](Store& store) { store.counters.clear(); });
}

void clear_metrics() {
  with_store([](Store& store) { store.metrics.clear(); });
}

double Stopwatch::nanoseconds() const {
  return std::chrono::duration<double, std::nano>(std::chrono::steady_clock::now() - start_)
      .count();
}

void Stopwatch::sample(std::string_view metric, int64_t amount) const {
  const double time = nanoseconds();
  graph::sample(metric, time);
  if (notes(kEvents)) {
    add_event({std::string(metric), {}, amount, now() - static_cast<int64_t>(time)});
  }
}

}  // namespace podling::graph
