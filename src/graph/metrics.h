// Counters and timings, under the names that torch_xla.debug.metrics reports.
#pragma once

#include <chrono>
#include <cstdint>
#include <deque>
#include <map>
#include <string>
#include <string_view>

namespace podling::graph {

struct Metric {
  int64_t count = 0;
  double sum = 0;
  // The latest (seconds since the epoch, value) pairs.
  std::deque<std::pair<double, double>> samples;
};

void count(std::string_view counter);
void sample(std::string_view metric, double value);

std::map<std::string, int64_t, std::less<>> counters();
std::map<std::string, Metric, std::less<>> metrics();
void clear_counters();
void clear_metrics();

class Stopwatch {
 public:
  double nanoseconds() const;
  // Samples the nanoseconds since construction, and adds them to the trace with `amount`.
  void sample(std::string_view metric, int64_t amount = 0) const;

 private:
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

}  // namespace podling::graph
