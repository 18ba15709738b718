#include <gtest/gtest.h>

#include "graph/device.h"
#include "hlo/ops/collective.h"

namespace podling::graph {
namespace {

using hlo::Values;
using runtime::Buffers;

const hlo::Type kVector{hlo::kF32, {4}};

// Computes nothing. It keeps what it was asked, and refuses the programs that hold `poison`.
struct FakeClient : runtime::Client {
  struct Buffer : runtime::Buffer {
    hlo::Ints shape() const override { return kVector.shape; }
    int device_id() const override { return 0; }
  };
  struct Executable : runtime::Executable {
    std::vector<hlo::Tiling> result_tilings() const override { return {}; }
    int64_t code_bytes() const override { return *size; }
    std::shared_ptr<int64_t> size;
  };

  const std::string& platform() const override { return name; }
  int process_index() const override { return 0; }
  const std::vector<runtime::DeviceInfo>& local_devices() const override { return devices; }
  const std::vector<runtime::DeviceInfo>& global_devices() const override { return devices; }
  runtime::BufferPtr upload(const runtime::HostArray& /*array*/, int /*device*/) override {
    return std::make_shared<Buffer>();
  }
  runtime::HostArray download(const runtime::Buffer& /*buffer*/, const hlo::Type& type) override {
    const auto array = runtime::HostArray::allocate(type);
    std::fill_n(array.bytes.get(), type.bytes(), std::byte{0});
    return array;
  }
  std::unique_ptr<runtime::Executable> compile(const std::string& module,
                                               const runtime::CompileOptions& /*how*/) override {
    hlo::require(module.find(poison) == std::string::npos, "cannot compile");
    modules.push_back(module);
    auto executable = std::make_unique<Executable>();
    executable->size = code_bytes;
    return executable;
  }
  std::vector<Buffers> execute(const runtime::Executable& /*executable*/,
                               std::span<const runtime::Launch> /*launches*/,
                               std::span<const int64_t> keep, runtime::OnDone done) override {
    kept.push_back(keep.size());
    done(std::nullopt);
    return {Buffers(4, std::make_shared<Buffer>())};
  }

  std::string name = "fake";
  std::string poison = "stablehlo.tanh";
  std::vector<runtime::DeviceInfo> devices = {{}};
  std::vector<std::string> modules;
  std::vector<size_t> kept;
  // Each loaded program shares it.
  std::shared_ptr<int64_t> code_bytes = std::make_shared<int64_t>(0);
};

class Steps : public testing::Test {
 protected:
  ValuePtr apply(hlo::Value (*function)(const hlo::Value&), const ValuePtr& x) {
    const OpPtr op = make_op({kVector}, [&](const Values& xs) { return function(xs[0]); });
    const auto recording = device.record();
    return recording.tape.hold(recording.tape.append(op, std::array{recording.tape.use(x)}));
  }
  void apply_in_place(hlo::Value (*function)(const hlo::Value&), ValuePtr& x) {
    ValuePtr result = apply(function, x);
    device.lock().tape.replace(*x, *result);
    x = std::move(result);
  }
  void finish() {
    device.sync();
    device.wait();
  }
  static hlo::Value reduced(const hlo::Value& x) {
    return hlo::all_reduce({x}, {.members = {{0}}},
                           [](const auto& a, const auto& b) { return a + b; })[0];
  }

  FakeClient client;
  Device device{client, 0, Mode::kIndependent};
  ValuePtr input = host_value(runtime::HostArray::allocate(kVector));
};

TEST_F(Steps, EqualStepsCompileOnce) {
  for (int step = 0; step < 5; ++step) {
    apply_in_place(hlo::sin, input);
    finish();
  }
  EXPECT_EQ(client.modules.size(), 1);
  EXPECT_EQ(client.kept.size(), 5);
}

TEST_F(Steps, AnInputIsDonatedUnlessSomethingHoldsIt) {
  for (const bool snapshot : {false, false, true}) {
    const ValuePtr held = snapshot ? input : nullptr;
    apply_in_place(hlo::sin, input);
    finish();
  }
  // A program's first run keeps small inputs, so that a failure can be retried in parts.
  EXPECT_EQ(client.kept, (std::vector<size_t>{1, 0, 1}));
}

TEST_F(Steps, DeadWorkIsNotRun) {
  apply(hlo::sin, input);
  finish();
  EXPECT_TRUE(client.modules.empty());
}

TEST_F(Steps, AFailedCompileLosesOnlyWhatDependsOnIt) {
  const ValuePtr lost = apply(hlo::cos, apply(hlo::tanh, input));
  const ValuePtr unrelated = apply(hlo::sin, input);
  EXPECT_THROW(device.read(unrelated), Failure);
  EXPECT_NO_THROW(device.read(unrelated));
  EXPECT_THROW(device.read(lost), hlo::Error);
  EXPECT_THROW(apply(hlo::sin, lost), hlo::Error);
  EXPECT_NO_THROW(finish());
}

TEST_F(Steps, ALongLoopIsCutWhereItRepeats) {
  for (int round = 0; round < 3000; ++round) {
    for (const auto function : {hlo::sin, hlo::cos, hlo::exp}) apply_in_place(function, input);
  }
  device.wait();
  EXPECT_EQ(client.modules.size(), 1);
  EXPECT_GT(client.kept.size(), 5);
}

TEST_F(Steps, ProgramsThatHoldTooMuchAreUnloadedUnlessTheyAreInUse) {
  *client.code_bytes = device.group()->target().memory_bytes / 16 / 10;
  for (int length = 1; length <= 30; ++length) {
    for (int op = 0; op < length; ++op) apply_in_place(hlo::cos, input);
    finish();
    apply_in_place(hlo::sin, input);
    finish();
  }
  EXPECT_EQ(client.modules.size(), 31);
  EXPECT_EQ(client.code_bytes.use_count() - 1, 10);
}

TEST_F(Steps, AReplicasReadLeavesItsCollectiveProgramAlone) {
  device.set_mode(Mode::kReplicas);
  for (const bool reads : {false, true}) {
    const ValuePtr loss = apply(hlo::sin, input);
    if (reads) device.read(loss);
    const ValuePtr total = apply(reduced, apply(hlo::cos, loss));
    if (reads) device.read(apply(hlo::exp, loss));
    finish();
  }
  const std::vector<CollectiveLaunch> launches = device.status().latest;
  ASSERT_EQ(launches.size(), 2);
  EXPECT_EQ(launches[0].fingerprint.with_ancestors, launches[1].fingerprint.with_ancestors);
  ASSERT_EQ(client.modules.size(), 4);  // the step, two reads, and the step again
  EXPECT_EQ(client.modules.front(), client.modules.back());
}

TEST(Tape, FindsTheSmallestPeriod) {
  EXPECT_EQ(smallest_period(std::vector{1, 2, 1, 1, 2, 1, 1}), 3);
  EXPECT_EQ(smallest_period(std::vector{1, 2, 3}), 3);
}

TEST(Cache, ForgetsWhatWasNotUsedLately) {
  Cache<int, int, std::hash<int>> cache(8);
  for (int key = 0; key < 100; ++key) {
    cache.insert(key, key + 1);
    ASSERT_EQ(cache.find(0), 1);
  }
  EXPECT_EQ(cache.find(99), 100);
  EXPECT_EQ(cache.find(50), 0);
}

}  // namespace
}  // namespace podling::graph
