#include <gtest/gtest.h>
#include <pjrt_c_api.h>

#include <map>
#include <numeric>

#include "runtime/host_array.h"
#include "runtime/key_value.h"
#include "runtime/protobuf.h"
#include "runtime/tiling.h"

namespace podling::runtime {
namespace {

using hlo::Ints;

std::span<int64_t> elements(const HostArray& array) {
  return {reinterpret_cast<int64_t*>(array.bytes.get()),
          static_cast<size_t>(hlo::product(array.type.shape))};
}

Ints values(const HostArray& array) { return {elements(array).begin(), elements(array).end()}; }

TEST(HostArray, ReadsAndWritesBlocks) {
  const HostArray whole = HostArray::allocate({hlo::kI64, {2, 2, 4}});
  std::iota(elements(whole).begin(), elements(whole).end(), 0);
  const HostArray block = whole.block({0, 1, 2}, {2, 1, 2});
  EXPECT_EQ(values(block), (Ints{6, 7, 14, 15}));
  whole.set_block({0, 0, 0}, block);
  EXPECT_EQ(values(whole.block({0, 0, 0}, {2, 1, 4})), (Ints{6, 7, 2, 3, 14, 15, 10, 11}));
  EXPECT_EQ(elements(whole.block({1, 0, 0}, {1, 2, 4})).data(), &elements(whole)[8]);
}

TEST(Protobuf, ReadsWhatItWrites) {
  const std::string message =
      field(1, -1) + field(2, "text") + field(300, varint(5) + varint(1000)) + field(1, 7);
  EXPECT_EQ(numbers_in(message, 1), (Ints{-1, 7}));
  EXPECT_EQ(numbers_in(message, 300), (Ints{5, 1000}));
  EXPECT_EQ(messages_in(message, 2).at(0), "text");
  EXPECT_THROW(messages_in(message.substr(0, 14), 2), hlo::Error);
}

TEST(Tiling, ReadsWhatXlaSerializes) {
  // {devices=[2,1,2]<=[2,2]T(1,0) last_tile_dim_replicate}
  const std::string iota("\x08\x03\x1a\x03\x02\x01\x02\x30\x01\x4a\x02\x02\x02\x52\x02\x01\x00",
                         17);
  const auto tilings = parse_tilings(field(1, 2) + field(5, iota) + field(5, std::string()));
  ASSERT_EQ(tilings.size(), 2);
  EXPECT_EQ(tilings[0].counts, (Ints{2, 1}));
  EXPECT_EQ(tilings[0].partitions, (Ints{0, 2, 1, 3}));
  EXPECT_TRUE(tilings[1].partitions.empty());
}

TEST(Tiling, ReadsNamedShardings) {
  // From libtpu 0.0.55: [{"a0"}, {}] on a mesh of four.
  const std::string real(
      "r\x14\x12\x08\n\x06\n\x02"
      "a0\x10\x04\x1a\x04\n\x00\x10\x01\x1a\x02\x10\x01",
      22);
  EXPECT_EQ(parse_tilings(real).at(0).counts, (Ints{4, 1}));
  EXPECT_EQ(parse_tilings(real).at(0).partitions, (Ints{0, 1, 2, 3}));

  const std::string two_by_four = field(1, field(2, 2)) + field(1, field(2, 4));
  const auto partitions = [&](const std::string& devices, const std::string& rest) {
    return parse_tilings(field(14, field(2, two_by_four + devices) + rest)).at(0).partitions;
  };
  const auto axis = [](int64_t index, const std::string& part = "") {
    return field(1, field(1, index) + part);
  };
  EXPECT_EQ(partitions("", field(3, axis(1))), (Ints{0, 4, 1, 5, 2, 6, 3, 7}));
  EXPECT_EQ(partitions("", field(3, axis(1) + axis(0))), (Ints{0, 4, 1, 5, 2, 6, 3, 7}));
  const std::string inner_half = field(2, field(1, 2) + field(2, 2));
  EXPECT_EQ(partitions("", field(3, axis(1, inner_half)) + field(3, axis(0))),
            (Ints{0, 2, 4, 6, 1, 3, 5, 7}));
  const std::string listed = field(2, std::string("\7\6\5\4\3\2\1\0", 8));
  EXPECT_EQ(partitions(listed, field(3, axis(0))), (Ints{7, 6, 5, 4, 3, 2, 1, 0}));
  const std::string iota = field(3, field(1, 4) + field(1, 2) + field(2, 1) + field(2, 0));
  EXPECT_EQ(partitions(iota, field(3, axis(0))), (Ints{0, 2, 4, 6, 1, 3, 5, 7}));
  EXPECT_EQ(partitions("", field(3, std::string())), Ints{});
  EXPECT_EQ(parse_tilings(field(14, std::string())).at(0).partitions, Ints{});
  EXPECT_THROW(partitions("", field(/*unreduced_axes*/ 5, field(1, 1))), hlo::Error);
}

struct MapStore : KeyValueStore {
  void put(const std::string& key, const std::string& value) override { map[key] = value; }
  std::optional<std::string> get(const std::string& key,
                                 std::chrono::milliseconds /*patience*/) override {
    if (key == "raises") throw std::runtime_error("the store is gone");
    return map.contains(key) ? std::optional(map[key]) : std::nullopt;
  }
  std::map<std::string, std::string> map;
};

TEST(KeyValue, ServesAPluginAndReportsErrorsItsWay) {
  MapStore store;
  PJRT_Client_Create_Args create{};
  connect(store, create);
  static PJRT_Error_Code reported;
  PJRT_CallbackError report = [](PJRT_Error_Code code, const char*, size_t) -> PJRT_Error* {
    reported = code;
    return nullptr;
  };
  const auto get = [&]<typename Args>(PJRT_Error* (*callback)(Args*), const std::string& key) {
    Args call{.key = key.data(), .key_size = key.size(), .callback_error = &report};
    call.user_arg = create.kv_get_user_arg;
    callback(&call);
    if (call.value == nullptr) return std::string();
    std::string value(call.value, call.value_size);
    call.value_deleter_callback(call.value);
    return value;
  };

  PJRT_KeyValuePutCallback_Args put{.key = "k", .key_size = 1, .value = "a\0b", .value_size = 3};
  put.user_arg = create.kv_put_user_arg;
  EXPECT_EQ(create.kv_put_callback(&put), nullptr);
  EXPECT_EQ(get(create.kv_get_callback, "k"), std::string("a\0b", 3));
  get(create.kv_try_get_callback, "absent");
  EXPECT_EQ(reported, PJRT_Error_Code_NOT_FOUND);
  get(create.kv_get_callback, "absent");
  EXPECT_EQ(reported, PJRT_Error_Code_DEADLINE_EXCEEDED);
  get(create.kv_get_callback, "raises");
  EXPECT_EQ(reported, PJRT_Error_Code_UNAVAILABLE);
}

}  // namespace
}  // namespace podling::runtime
