#pragma once

#include <cstdint>

namespace podling::ops {

// What one step of a recurrent layer computes.
enum class RnnCell : uint8_t { kTanh, kRelu, kGru, kLstm };

}  // namespace podling::ops
