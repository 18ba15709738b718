#include "runtime/process.h"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>

#include "hlo/error.h"

namespace podling::runtime {
namespace {

std::atomic<bool> forked = false;

}  // namespace

std::optional<std::string> variable(std::string_view name) {
  const auto* declared = std::ranges::find(kVariables, name);
  hlo::require(declared != kVariables.end(), "{} is not listed in runtime/process.h", name);
  const char* value = std::getenv(*declared);
  if (value == nullptr || *value == '\0') return std::nullopt;
  return value;
}

bool flag(std::string_view name) {
  const std::string value = variable(name).value_or("0");
  return value != "0" && value != "false" && value != "False";
}

void note_client_started() {
  pthread_atfork(nullptr, nullptr, [] { forked = true; });
}

bool forked_from_client() { return forked.load(std::memory_order_relaxed); }

}  // namespace podling::runtime
