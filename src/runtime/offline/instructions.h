#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "hlo/ir/type.h"

namespace podling::runtime {

// One of a compiled program's operations.
struct Instruction {
  std::string opcode;
  // Tuples are flattened, and what PyTorch has no dtype for is left out.
  std::vector<hlo::Type> results;
  // The results of a fused instruction never reach the device's memory.
  bool fused = false;
  // Of a collective. The compiler may split one into several instructions, which share this.
  int64_t channel = 0;
  // The name in its metadata.
  std::string origin;
};

// Reads an xla.HloModuleProto. Of the fused instructions it gives only the collectives.
std::vector<Instruction> instructions_in(std::string_view module);

}  // namespace podling::runtime
