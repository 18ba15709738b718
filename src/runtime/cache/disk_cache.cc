// An entry is the digest of its key and program, then the program. It appears by a rename, so a
// reader sees all of it or none, and the digest catches whatever a crash or a disk does later.
#include "runtime/cache/disk_cache.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <fstream>
#include <mutex>

#include "hlo/ir/error.h"
#include "runtime/protobuf.h"

namespace podling::runtime {
namespace {

namespace fs = std::filesystem;

constexpr size_t kDigestSize = 64;
constexpr std::string_view kSuffix = ".podling";
constexpr uint64_t kTrimsPerFill = 100;
// A file still unfinished after this long was left by a process that died.
constexpr std::chrono::hours kLongestWrite{1};

struct Close {
  void operator()(std::FILE* file) const { std::fclose(file); }
};
using File = std::unique_ptr<std::FILE, Close>;

// XLA's CPU code uses every instruction that the compiling machine has.
std::string cpu_features() {
  std::ifstream info("/proc/cpuinfo");
  std::string features;
  for (std::string line; std::getline(info, line) && !line.empty();) {
    for (const char* name : {"model", "flags", "Features", "CPU "}) {
      if (line.starts_with(name)) features += line;
    }
  }
  return features;
}

// XLA's CPU loader takes these hints to LLVM for instructions that the machine lacks, and warns of
// SIGILL at every load. The code is compiled by now, so they no longer matter.
void drop_tuning_hints(std::string& program) {
  for (const std::string_view hint : {"+prefer-no-gather", "+prefer-no-scatter"}) {
    for (size_t at = program.find(hint); at != std::string::npos; at = program.find(hint, at)) {
      program[at] = '-';
    }
  }
}

std::string describe(const DeviceInfo& device) {
  std::string text = field(1, device.id) + field(2, device.process_index) + field(3, device.kind);
  for (const auto& [name, value] : device.attributes) {
    // The place in the topology. Other attributes may change from one start to the next.
    if (const auto* coords = std::get_if<hlo::Ints>(&value); coords && name == "coords") {
      for (const int64_t coord : *coords) text += field(4, coord);
    }
  }
  return text;
}

struct Current {
  std::mutex mutex;
  std::shared_ptr<const DiskCache> cache;
};
Current& current = *new Current;  // a compile may still be running when the process exits

}  // namespace

std::string DiskCache::key(const Client& client, const std::string& module,
                           const CompileOptions& options) const {
  std::string context = field(1, client.platform()) + field(2, client.compiler_version()) +
                        field(3, settings_.flags) + field(4, options.serialize());
  static const std::string& features = *new std::string(cpu_features());
  if (client.platform() == "cpu") context += field(5, features);
  for (const DeviceInfo& device : client.global_devices()) context += field(6, describe(device));
  return settings_.digest(field(1, context), module);
}

std::unique_ptr<Executable> DiskCache::load(const std::string& key, Client& client,
                                            const CompileOptions& options) const {
  try {
    const std::optional<std::string> program = read(key);
    return program ? client.load(*program, options) : nullptr;
  } catch (const std::exception& error) {
    warn_once(hlo::format("cannot load {}: {}. It is compiled again", path_of(key).string(),
                          error.what()));
    return nullptr;
  }
}

void DiskCache::store(const std::string& key, const Executable& executable) const {
  if (settings_.readonly) return;
  try {
    std::optional<std::string> program = executable.serialize();
    hlo::require(program.has_value(), "this runtime cannot store programs");
    hlo::require(program->size() + kDigestSize <= settings_.most_bytes,
                 "it has {} bytes, and the whole cache may have {}", program->size(),
                 settings_.most_bytes);
    drop_tuning_hints(*program);
    write(key, *program);
    if (is_time_to_trim(program->size())) trim();
  } catch (const std::exception& error) {
    warn_once(hlo::format("cannot keep a program in {}: {}. The next run compiles it again",
                          settings_.folder.string(), error.what()));
  }
}

fs::path DiskCache::path_of(const std::string& key) const {
  return settings_.folder / (key + std::string(kSuffix));
}

std::optional<std::string> DiskCache::read(const std::string& key) const {
  // Opening a pipe of this name must not block.
  const int descriptor = open(path_of(key).c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (descriptor < 0 && errno == ENOENT) return std::nullopt;
  const File file(descriptor < 0 ? nullptr : fdopen(descriptor, "rb"));
  struct stat about{};
  if (!file || fstat(descriptor, &about) != 0) hlo::fail("{}", std::strerror(errno));
  // An entry is machine code, which runs with this user's rights.
  hlo::require((about.st_uid == geteuid() || about.st_uid == 0) &&
                   (about.st_mode & (S_IWGRP | S_IWOTH)) == 0,
               "another user could have written it");

  const auto size = static_cast<size_t>(about.st_size);
  hlo::require(S_ISREG(about.st_mode) && size >= kDigestSize && size <= settings_.most_bytes,
               "it is damaged");
  std::string digest(kDigestSize, 0);
  std::string program(size - kDigestSize, 0);
  hlo::require(std::fread(digest.data(), 1, digest.size(), file.get()) == digest.size() &&
                   std::fread(program.data(), 1, program.size(), file.get()) == program.size() &&
                   digest == settings_.digest(key, program),
               "it is damaged");
  if (!settings_.readonly) futimens(descriptor, nullptr);  // trim() goes by this time
  return program;
}

void DiskCache::write(const std::string& key, const std::string& program) const {
  const std::string digest = settings_.digest(key, program);
  std::string partial = path_of(key).string() + ".XXXXXX";
  const int descriptor = mkostemp(partial.data(), O_CLOEXEC);  // only its owner may read it
  File file(descriptor < 0 ? nullptr : fdopen(descriptor, "wb"));
  if (file && std::fwrite(digest.data(), 1, digest.size(), file.get()) == digest.size() &&
      std::fwrite(program.data(), 1, program.size(), file.get()) == program.size() &&
      std::fclose(file.release()) == 0 && std::rename(partial.c_str(), path_of(key).c_str()) == 0) {
    return;
  }
  const std::string reason = std::strerror(errno);
  if (descriptor >= 0) unlink(partial.c_str());
  throw hlo::Error(reason);
}

// Listing a full folder takes longer than compiling a small program.
bool DiskCache::is_time_to_trim(uint64_t written) const {
  const uint64_t bytes = bytes_written_ += written;
  const uint64_t count = ++entries_written_;
  const uint64_t byte_stride = settings_.most_bytes / kTrimsPerFill + 1;
  return (count - 1) % (settings_.most_entries / kTrimsPerFill + 1) == 0 ||
         bytes / byte_stride != (bytes - written) / byte_stride;
}

void DiskCache::trim() const {
  std::vector<std::tuple<fs::file_time_type, uint64_t, fs::path>> entries;
  std::error_code gone;  // other processes trim too
  for (const fs::directory_entry& file : fs::directory_iterator(settings_.folder)) {
    const std::string name = file.path().filename();
    if (name.find_first_not_of("0123456789abcdef") != kDigestSize) continue;
    const std::string_view ending = std::string_view(name).substr(kDigestSize);
    if (!ending.starts_with(kSuffix)) continue;
    const fs::file_time_type used = file.last_write_time(gone);
    const uint64_t size = gone ? 0 : file.file_size(gone);
    if (gone) continue;
    if (ending == kSuffix) {
      entries.emplace_back(used, size, file.path());
    } else if (fs::file_time_type::clock::now() - used > kLongestWrite) {
      fs::remove(file.path(), gone);
    }
  }
  std::ranges::sort(entries, std::greater());
  uint64_t bytes = 0;
  size_t count = 0;
  for (const auto& [used, size, path] : entries) {
    bytes += size;
    if (++count > settings_.most_entries || bytes > settings_.most_bytes) fs::remove(path, gone);
  }
}

void DiskCache::warn_once(const std::string& problem) const {
  if (!has_warned_.exchange(true)) std::fprintf(stderr, "podling: %s.\n", problem.c_str());
}

void set_disk_cache(std::shared_ptr<const DiskCache> cache) {
  const std::scoped_lock lock(current.mutex);
  current.cache = std::move(cache);
}

std::shared_ptr<const DiskCache> disk_cache() {
  const std::scoped_lock lock(current.mutex);
  return current.cache;
}

}  // namespace podling::runtime
