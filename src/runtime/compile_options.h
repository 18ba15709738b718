#pragma once

#include <string>

namespace podling::runtime {

struct CompileOptions {
  int device_id = 0;
  // The program takes one tuple; callers still pass a flat list.
  bool tupled_arguments = false;

  // As an xla.CompileOptionsProto.
  std::string serialize() const;
};

}  // namespace podling::runtime
