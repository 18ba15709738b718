#pragma once

#include <cstddef>
#include <memory>

#include "hlo/ir/type.h"

namespace podling::runtime {

// Row-major elements in host memory. They never change once shared.
struct HostArray {
  hlo::Type type;
  std::shared_ptr<std::byte> bytes;

  static HostArray allocate(hlo::Type type);
  // The block of this shape that begins at `start`. It shares memory where it can.
  HostArray block(const hlo::Ints& start, const hlo::Ints& shape) const;
  void set_block(const hlo::Ints& start, const HostArray& block) const;
};

}  // namespace podling::runtime
