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
Store& store = immortal<Store>();

}  // namespace

void count(std::string_view counter) {
  const std::scoped_lock lock(store.mutex);
  ++store.counters[std::string(counter)];
}

void sample(std::string_view metric, double value) {
  const std::chrono::duration<double> now = std::chrono::system_clock::now().time_since_epoch();
  const std::scoped_lock lock(store.mutex);
  Metric& entry = store.metrics[std::string(metric)];
  ++entry.count;
  entry.sum += value;
  if (entry.samples.size() == kKeptSamples) entry.samples.pop_front();
  entry.samples.emplace_back(now.count(), value);
}

std::map<std::string, int64_t, std::less<>> counters() {
  const std::scoped_lock lock(store.mutex);
  return store.counters;
}

std::map<std::string, Metric, std::less<>> metrics() {
  const std::scoped_lock lock(store.mutex);
  return store.metrics;
}

void clear_counters() {
  const std::scoped_lock lock(store.mutex);
  store.counters.clear();
}

void clear_metrics() {
  const std::scoped_lock lock(store.mutex);
  store.metrics.clear();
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
