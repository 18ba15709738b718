#include <gtest/gtest.h>

#include <condition_variable>

#include "clients.h"
#include "graph/execution/device_group.h"
#include "runtime/protobuf.h"

namespace podling::runtime {
namespace {

using hlo::Ints;

struct SharedStore : KeyValueStore {
  void put(const std::string& key, const std::string& value) override {
    const std::scoped_lock lock(mutex);
    map[key] = value;
    changed.notify_all();
  }
  std::optional<std::string> get(const std::string& key,
                                 std::chrono::milliseconds patience) override {
    std::unique_lock lock(mutex);
    if (!waits) patience = {};
    if (!changed.wait_for(lock, patience, [&] { return map.contains(key); })) return std::nullopt;
    return map[key];
  }
  bool waits = true;
  std::mutex mutex;
  std::condition_variable changed;
  std::map<std::string, std::string> map;
};

std::unique_ptr<Client> start_host(int64_t process, std::shared_ptr<KeyValueStore> store) {
  return make_pjrt_client(STAND_IN_PLUGIN, {{"process", process}}, std::move(store));
}

Ints each(const std::vector<DeviceInfo>& devices, int DeviceInfo::* member) {
  Ints values;
  for (const DeviceInfo& device : devices) values.push_back(device.*member);
  return values;
}

template <typename Call>
std::string error_of(Call call) {
  try {
    call();
  } catch (const hlo::Error& error) {
    return error.what();
  }
  return "no error";
}

// Process 0 has the devices 6 and 2, and process 3 has 1 and 5.
class TwoHosts : public testing::Test {
 protected:
  TwoHosts() {
    const auto store = std::make_shared<SharedStore>();
    auto starting = std::async(std::launch::async, start_host, 3, store);
    host = start_host(0, store);
    other = starting.get();
  }
  std::unique_ptr<Client> host;
  std::unique_ptr<Client> other;
};

TEST_F(TwoHosts, FindEachOtherThroughTheStore) {
  for (const Client* client : {host.get(), other.get()}) {
    EXPECT_EQ(each(client->global_devices(), &DeviceInfo::id), (Ints{1, 2, 5, 6}));
    EXPECT_EQ(each(client->global_devices(), &DeviceInfo::process_index), (Ints{3, 0, 3, 0}));
  }
  EXPECT_EQ(other->process_index(), 3);
  EXPECT_EQ(each(other->local_devices(), &DeviceInfo::id), (Ints{1, 5}));
  EXPECT_EQ(each(host->local_devices(), &DeviceInfo::id), (Ints{2, 6}));
}

TEST(AHostAlone, SaysWhatItWaitedFor) {
  const auto store = std::make_shared<SharedStore>();
  store->waits = false;
  EXPECT_EQ(error_of([&] { start_host(0, store); }),
            "the PJRT plugin " STAND_IN_PLUGIN " could not start: no process has set devices of 3");
}

TEST_F(TwoHosts, RunAProgramOnOneOwnDevice) {
  const graph::DeviceGroup group(*host, 1, graph::Mode::kReplicas);
  const auto program = group.compile(sum_module(4), {}, /*communicates=*/false);
  const BufferPtr result = run(*host, *program, {{1, {filled(*host, 1, 4, 10)}}}).at(0);
  EXPECT_EQ(result->device_id(), 6);
  EXPECT_EQ(first_element(*host, result), 11);
}

TEST_F(TwoHosts, LaunchEachReplicaOfAProgramForAllDevices) {
  const auto program = other->compile(sum_module(4), {{1, 2, 5, 6}});
  for (const int device : {1, 0}) {
    const auto result =
        run(*other, *program, {{device, {filled(*other, device, 4, device)}}}).at(0);
    EXPECT_EQ(result->device_id(), other->local_devices()[device].id);
    EXPECT_EQ(first_element(*other, result), device + 1);
  }
}

TEST_F(TwoHosts, RunOnlyTheirOwnPartitions) {
  const hlo::ShardingPtr rows = hlo::intern({{{4}, {0, 1, 2, 3}, {"x"}}, {{0}}});
  hlo::Builder builder;
  hlo::Module module{.partitioned = true};
  module.parameters = {{-1, module.use(rows)}};
  module.result_shardings = {std::nullopt};
  module.main = builder.finish({builder.parameter({hlo::kI32, {4}}) * 10});
  const HostArray whole = HostArray::allocate({hlo::kI32, {4}});
  std::ranges::copy(std::array{1, 2, 3, 4}, reinterpret_cast<int32_t*>(whole.bytes.get()));

  const graph::DeviceGroup group(*host, 0, graph::Mode::kSpmd);
  EXPECT_EQ(group.partitions(), (Ints{1, 3}));
  EXPECT_TRUE(group.depends_on_others(/*communicates=*/false));
  EXPECT_FALSE(group.holds_all(rows));
  const auto program = group.compile(module.print(), {}, /*communicates=*/false);
  EXPECT_EQ(program->result_tilings().at(0).counts, Ints{4});
  const Buffers shards = group.upload(whole, rows);
  const Buffers results = run(*host, *program, {{0, {shards[0]}}, {1, {shards[1]}}});
  EXPECT_EQ(first_element(*host, results[0]), 20);
  EXPECT_EQ(first_element(*host, results[1]), 40);
}

TEST_F(TwoHosts, PassOnThePluginsStatistics) {
  const MemoryStats stats = other->memory_stats(1);
  EXPECT_EQ(std::tuple(stats.used, stats.peak, stats.limit), std::tuple(105, 205, 1000));
}

TEST_F(TwoHosts, RecordOneTraceAtATime) {
  auto trace = host->start_trace();
  EXPECT_EQ(error_of([&] { host->start_trace(); }), "the device's profiler failed: busy");
  EXPECT_EQ(trace->stop(), field(1, field(2, "/device:TPU:0") + field(1, 0)));
  host->start_trace().reset();
  EXPECT_NE(host->start_trace(), nullptr);
}

TEST(Ledger, CountsBuffersUntilTheyDieOrAreConsumed) {
  const auto client = make_pjrt_client(CPU_PLUGIN, {{"cpu_device_count", int64_t{2}}});
  const auto program = client->compile(sum_module(1000, 1, /*in_place=*/true), {{1}});
  BufferPtr input = filled(*client, 1, 1000, 0);
  const Buffers results = run(*client, *program, {{1, {input}}});
  EXPECT_EQ(client->memory_stats(1).peak, 4000);
  input.reset();
  EXPECT_EQ(client->memory_stats(1).used, 4000);
  run(*client, *program, {{1, results}}, /*keep=*/{0});
  EXPECT_EQ(client->memory_stats(1).used, 4000);
  EXPECT_EQ(client->memory_stats(1).peak, 8000);
  EXPECT_EQ(client->memory_stats(0).peak, 0);
}

}  // namespace
}  // namespace podling::runtime
