#include "runtime/cache/disk_cache.h"

#include <gtest/gtest.h>
#include <sys/stat.h>

#include <fstream>
#include <set>
#include <thread>

#include "clients.h"

namespace podling::runtime {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;

std::string digest(std::string_view first, std::string_view second = {}) {
  return hlo::format("{:064x}", std::hash<std::string>()(std::string(first) += second));
}

struct Bytes : Executable {
  explicit Bytes(size_t count) : count(count) {}
  std::vector<hlo::Tiling> result_tilings() const override { return {}; }
  std::optional<std::string> serialize() const override { return std::string(count, 'x'); }
  size_t count;
};

class Folder : public testing::Test {
 protected:
  Folder() {
    std::string name = testing::TempDir() + "cacheXXXXXX";
    settings.folder = mkdtemp(name.data());
    testing::internal::CaptureStderr();
  }
  ~Folder() override {
    EXPECT_EQ(was_asked ? 0 : warnings(), 0);
    fs::remove_all(settings.folder);
  }
  size_t warnings() {
    was_asked = true;
    std::istringstream log(testing::internal::GetCapturedStderr());
    size_t count = 0;
    for (std::string line; std::getline(log, line);) count += line.starts_with("podling: ");
    return count;
  }
  fs::path entry(const std::string& name) const { return settings.folder / (name + ".podling"); }
  std::set<fs::path> files() const {
    return {fs::directory_iterator(settings.folder), fs::directory_iterator()};
  }
  static const Executable& program() {
    static const auto compiled = cpu_client().compile(sum_module(4, 7), {{1}});
    return *compiled;
  }
  bool hits() { return DiskCache(settings).load(key, client, {{1}}) != nullptr; }
  static void age(const fs::path& path, std::chrono::seconds by) {
    fs::last_write_time(path, fs::file_time_type::clock::now() - by);
  }

  Client& client = cpu_client();
  DiskCache::Settings settings{.most_bytes = 1 << 20, .digest = digest};
  std::string key = digest("key");
  bool was_asked = false;
};

TEST_F(Folder, GivesBackAProgramThatRuns) {
  EXPECT_FALSE(hits());
  DiskCache(settings).store(key, program());
  EXPECT_EQ(fs::status(entry(key)).permissions(), fs::perms::owner_read | fs::perms::owner_write);
  const auto loaded = DiskCache(settings).load(key, client, {{1}});
  const BufferPtr result = run(client, *loaded, {{1, {filled(client, 1, 4, 10)}}}).at(0);
  EXPECT_EQ(first_element(client, result), 17);
  EXPECT_EQ(result->device_id(), 1);
}

TEST_F(Folder, KeysCoverTextOptionsFlagsAndDevices) {
  const DiskCache cache(settings);
  settings.flags = "--xla_cpu_enable_fast_math";
  const auto one_device = make_pjrt_client(CPU_PLUGIN, {{"cpu_device_count", int64_t{1}}});
  const std::set keys = {cache.key(client, "a", {}),
                         cache.key(client, "b", {}),
                         cache.key(client, "a", {{1}}),
                         cache.key(client, "a", {{0, 1}}),
                         cache.key(client, "a", {{0, 1}, true}),
                         cache.key(*one_device, "a", {}),
                         DiskCache(settings).key(client, "a", {})};
  EXPECT_EQ(keys.size(), 7);
  EXPECT_TRUE(keys.contains(cache.key(client, "a", {})));
}

TEST_F(Folder, NeverLoadsADamagedOrForeignEntry) {
  const fs::path path = entry(key);
  const std::vector<std::function<void()>> harms = {
      [&] { fs::resize_file(path, 0); },
      [&] { fs::resize_file(path, fs::file_size(path) - 1); },
      [&] { fs::resize_file(path, 1ULL << 36); },
      [&] { std::fstream(path).seekp(500).write("harm", 4); },
      [&] { fs::permissions(path, fs::perms::others_write, fs::perm_options::add); },
      [&] { fs::remove(path), mkfifo(path.c_str(), 0600); },
      [&] { DiskCache(settings).store(key, Bytes(100)); },
      [&] {
        DiskCache(settings).store(digest("other"), program());
        fs::rename(entry(digest("other")), path);
      }};
  for (const auto& harm : harms) {
    DiskCache(settings).store(key, program());
    EXPECT_TRUE(hits());
    harm();
    EXPECT_FALSE(hits()) << "harm " << &harm - harms.data();
  }
  EXPECT_EQ(warnings(), harms.size());
}

TEST_F(Folder, DropsWhatHasGoneUnusedLongestAndNothingElse) {
  const auto [old, late] = std::pair(digest("old"), digest("late"));
  DiskCache(settings).store(key, program());
  settings.most_bytes = fs::file_size(entry(key)) + 1500;
  DiskCache(settings).store(old, Bytes(1000));
  const fs::path abandoned = entry(old).concat(".a1b2c3");
  const fs::path in_progress = entry(late).concat(".a1b2c3");
  const fs::path notes = settings.folder / "notes.podling";
  for (const fs::path& path : {abandoned, in_progress, notes}) std::ofstream(path) << "text";
  for (const fs::path& path : {entry(key), abandoned, notes}) age(path, 48h);
  age(entry(old), 24h);
  EXPECT_TRUE(hits());
  DiskCache(settings).store(late, Bytes(1000));
  EXPECT_EQ(files(), (std::set{entry(key), entry(late), in_progress, notes}));

  age(entry(key), 1h);
  settings.most_entries = 1;
  DiskCache(settings).store(late, Bytes(1));
  EXPECT_EQ(files(), (std::set{entry(late), in_progress, notes}));
}

TEST_F(Folder, WarnsOnceIfItCannotWrite) {
  settings.readonly = true;
  DiskCache(settings).store(key, Bytes(1));
  settings.readonly = false;
  DiskCache(settings).store(key, Bytes(settings.most_bytes));
  EXPECT_TRUE(files().empty());
  const DiskCache gone({.folder = settings.folder / "gone", .most_bytes = 100});
  gone.store(key, Bytes(1));
  gone.store(key, Bytes(1));
  EXPECT_EQ(warnings(), 2);
}

TEST_F(Folder, ReadersSeeWholeEntriesWhileOthersWrite) {
  DiskCache(settings).store(key, program());
  const auto use = [&] {
    for (int i = 0; i < 10; ++i) {
      DiskCache(settings).store(key, program());
      EXPECT_TRUE(hits());
    }
  };
  for (std::thread& thread : std::array{std::thread(use), std::thread(use), std::thread(use)}) {
    thread.join();
  }
  EXPECT_EQ(files(), std::set{entry(key)});
}

}  // namespace
}  // namespace podling::runtime
