#include "runtime/compile_options.h"

#include <cstdint>

namespace podling::runtime {
namespace {

std::string varint(uint64_t value) {
  std::string bytes;
  for (; value >= 0x80; value >>= 7) bytes += static_cast<char>(value | 0x80);
  return bytes + static_cast<char>(value);
}

std::string field(uint64_t number, int64_t value) { return varint(number << 3) + varint(value); }

std::string field(uint64_t number, const std::string& message) {
  return varint(number << 3 | 2) + varint(message.size()) + message;
}

}  // namespace

// The field numbers are those of xla/pjrt/proto/compile_options.proto and xla/xla_data.proto.
std::string CompileOptions::serialize() const {
  const std::string assignment = field(/*replica_count*/ 1, 1) + field(/*computation_count*/ 2, 1) +
                                 field(/*computation_devices*/ 3, field(1, varint(device_id)));
  const std::string build = field(/*device_ordinal*/ 1, -1) + field(/*num_replicas*/ 4, 1) +
                            field(/*num_partitions*/ 5, 1) +
                            field(/*device_assignment*/ 9, assignment);
  const auto turn_off = [](const std::string& flag) {
    return field(/*env_option_overrides*/ 7,
                 field(/*key*/ 1, flag) + field(/*value*/ 2, field(/*bool*/ 2, 0)));
  };
  return field(/*parameter_is_tupled_arguments*/ 2, tupled_arguments ? 1 : 0) +
         field(/*executable_build_options*/ 3, build) +
         // By default XLA drops the rounding in x.bfloat16().float(), which eager PyTorch performs,
         turn_off("xla_allow_excess_precision") +
         // and on the CPU lets max and min lose a NaN.
         turn_off("xla_cpu_enable_fast_min_max");
}

}  // namespace podling::runtime
