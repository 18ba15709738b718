// The field numbers are those of xla/service/hlo.proto and xla/xla_data.proto.
#include "runtime/offline/instructions.h"

#include <algorithm>
#include <array>

#include "runtime/protobuf.h"

namespace podling::runtime {
namespace {

// xla.PrimitiveType, in the order of hlo::DType.
constexpr std::array<int64_t, 17> kPrimitiveTypes = {1,  6,  7,  8,  9,  2,  3,  4, 5,
                                                     20, 19, 10, 16, 11, 12, 15, 18};

std::string_view message_in(std::string_view message, uint64_t number) {
  const auto found = messages_in(message, number);
  return found.empty() ? std::string_view() : found.back();
}

void add_arrays(std::string_view shape, std::vector<hlo::Type>& types) {
  for (const std::string_view element : messages_in(shape, /*tuple_shapes*/ 4)) {
    add_arrays(element, types);
  }
  const auto* found = std::ranges::find(kPrimitiveTypes, number_in(shape, /*element_type*/ 2));
  if (found == kPrimitiveTypes.end()) return;
  types.push_back({static_cast<hlo::DType>(found - kPrimitiveTypes.begin()),
                   numbers_in(shape, /*dimensions*/ 3)});
}

bool is_collective(std::string_view opcode) {
  return opcode.starts_with("all-") || opcode.starts_with("collective-") ||
         opcode == "reduce-scatter";
}

}  // namespace

std::vector<Instruction> instructions_in(std::string_view module) {
  std::vector<Instruction> instructions;
  for (const std::string_view computation : messages_in(module, /*computations*/ 3)) {
    const bool fused = number_in(computation, /*is_fusion_computation*/ 7) != 0;
    for (const std::string_view proto : messages_in(computation, /*instructions*/ 2)) {
      const std::string_view opcode = message_in(proto, /*opcode*/ 2);
      if (fused && !is_collective(opcode)) continue;
      instructions.push_back(
          {.opcode = std::string(opcode),
           .fused = fused,
           .channel = number_in(proto, /*channel_id*/ 26),
           .origin = std::string(message_in(message_in(proto, /*metadata*/ 7), /*op_name*/ 2))});
      add_arrays(message_in(proto, /*shape*/ 3), instructions.back().results);
    }
  }
  return instructions;
}

}  // namespace podling::runtime
