#pragma once

#include <string>
#include <vector>

#include "hlo/ir/signature.h"

namespace podling::runtime {

struct CompileOptions {
  // One for each replica, or for each partition.
  std::vector<int> device_ids = {0};
  bool partitioned = false;
  // The program takes one tuple; callers still pass a flat list.
  bool tupled_arguments = false;
  hlo::Signature signature;  // not serialized

  // As an xla.CompileOptionsProto.
  std::string serialize() const;
};

// What may be appended to serialized options to set one of XLA's flags for that program.
std::string flag_override(const std::string& flag, bool value);

// The TPU compiler refuses a few thousand separate parameters.
inline constexpr size_t kMostTpuParameters = 2000;

}  // namespace podling::runtime
