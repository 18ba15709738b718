// The ops behind the JAX bridge, export, manual sharding and offloading.
// aten/dispatch/registration.cc declares them.
#include "hlo/ops/call.h"
#include "hlo/ops/placement.h"
#include "hlo/ops/sharding.h"
#include "ops/core/lowering.h"

namespace podling::ops {
namespace {

LOWER("call", kWithoutMeta)(Values operands, int64_t function) {
  return call(defined_function(function), operands);
};

LOWER("custom_call", kWithoutMeta)(Values xs, std::string target, std::string config, Values like) {
  return custom_call({.target = target, .config = config}, xs, types_of(like));
};

LOWER("place", kWithoutMeta)(Value x, bool on_host) {
  return request_placement(x, on_host ? Memory::kHost : Memory::kDevice);
};

bool is_one_device(const Ints& partitions) { return partitions.size() == 1; }

LOWER("to_local", kWithoutMeta)(Value x, Ints shape, Ints partitions, std::vector<Ints> axes) {
  return is_one_device(partitions) ? x : to_local(x, *intern({{shape, partitions, {}}, axes}));
};

// With an entry too many, the devices along the first one's axes hold addends.
LOWER("to_global", kWithoutMeta)(Value x, Ints shape, Ints partitions, std::vector<Ints> axes) {
  if (is_one_device(partitions)) return x;
  const Sharding& sharding = *intern({{shape, partitions, {}}, axes});
  if (std::ssize(axes) == x.rank()) return to_global(x, sharding);
  return narrow_sum(to_global(unsqueeze(x, 0), sharding), {0});
};

}  // namespace
}  // namespace podling::ops
