#include "runtime/process.h"

#include <pthread.h>
#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <fstream>
#include <memory>

#include "hlo/ir/error.h"

namespace podling::runtime {
namespace {

std::atomic<bool> forked = false;

}  // namespace

std::optional<std::string> variable(const char* name) {
  const char* value = std::getenv(name);
  if (value == nullptr || *value == '\0') return std::nullopt;
  return value;
}

bool flag(const char* name) {
  const std::string value = variable(name).value_or("0");
  return value != "0" && value != "false" && value != "False";
}

void note_client_started() {
  pthread_atfork(nullptr, nullptr, [] { forked = true; });
}

bool forked_from_client() { return forked.load(std::memory_order_relaxed); }

bool is_short_of_memory_maps() {
  int64_t most = INT64_MAX;
  std::ifstream("/proc/sys/vm/max_map_count") >> most;
  std::ifstream maps("/proc/self/maps");
  return std::count(std::istreambuf_iterator(maps), {}, '\n') > most / 2;
}

void require_host_memory(int64_t bytes) {
  constexpr int64_t kAlwaysThere = int64_t{64} << 20;
  if (bytes < kAlwaysThere) return;
  void* block = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  hlo::require(block != MAP_FAILED, "Out of memory allocating {} bytes.", bytes);
  munmap(block, bytes);
}

void prefer_huge_pages(void* block, size_t bytes) {
  constexpr size_t kHugePage = size_t{2} << 20;
  if (std::align(kHugePage, kHugePage, block, bytes) != nullptr) {
    madvise(block, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
  }
}

}  // namespace podling::runtime
