// Compiled programs, kept between runs: one file each, named by a digest of what it depends on.
#pragma once

#include <atomic>
#include <filesystem>

#include "runtime/client.h"

namespace podling::runtime {

// Any number of threads and processes may share a folder. Files that are not entries are left
// alone. Nothing here throws: a cache that cannot be used warns once, and the caller compiles.
class DiskCache {
 public:
  struct Settings {
    std::filesystem::path folder;
    bool readonly = false;
    // Beyond either, by at most a hundredth for each process, the entries that have gone unused for
    // longest are removed.
    uint64_t most_bytes = 0;
    size_t most_entries = 10'000;
    // Whatever else steers the compiler, such as XLA_FLAGS.
    std::string flags;
    // Of two parts, one after the other, in 64 hexadecimal digits.
    std::function<std::string(std::string_view, std::string_view)> digest;
  };

  explicit DiskCache(Settings settings) : settings_(std::move(settings)) {}

  std::string key(const Client& client, const std::string& module,
                  const CompileOptions& options) const;
  // Null if the entry is absent, damaged, or one that another user could have written.
  std::unique_ptr<Executable> load(const std::string& key, Client& client,
                                   const CompileOptions& options) const;
  void store(const std::string& key, const Executable& executable) const;

 private:
  std::filesystem::path path_of(const std::string& key) const;
  std::optional<std::string> read(const std::string& key) const;
  void write(const std::string& key, const std::string& program) const;
  bool is_time_to_trim(uint64_t written) const;
  void trim() const;
  void warn_once(const std::string& problem) const;

  Settings settings_;
  mutable std::atomic<bool> has_warned_ = false;
  mutable std::atomic<uint64_t> bytes_written_ = 0;
  mutable std::atomic<uint64_t> entries_written_ = 0;
};

// The process's cache. Null, as at first, means none.
void set_disk_cache(std::shared_ptr<const DiskCache> cache);
std::shared_ptr<const DiskCache> disk_cache();

}  // namespace podling::runtime
