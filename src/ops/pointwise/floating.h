// Floating-point primitives that StableHLO lacks. They take widened values.
#pragma once

#include <limits>

#include "ops/core/call.h"

namespace podling::ops {

constexpr double kInf = std::numeric_limits<double>::infinity();
constexpr double kNaN = std::numeric_limits<double>::quiet_NaN();

constexpr double epsilon(DType dtype) { return real_dtype(dtype) == kF64 ? 0x1p-52 : 0x1p-23; }

// Unlike x < 0, true for -0.
Value sign_bit(const Value& x);
// As torch.sgn.
Value signum(const Value& x);
Value copy_sign(const Value& magnitude, const Value& sign);
Value is_inf(const Value& x);
// The constant coefficient comes first.
Value polynomial(const Value& x, const std::vector<double>& coefficients);

}  // namespace podling::ops
