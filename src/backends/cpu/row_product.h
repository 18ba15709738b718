#pragma once

#include <span>

namespace podling::cpu {

// result[i] is the dot product of `x` with row i of a row-major matrix. This is all that a linear
// layer does for one token, and memory sets its speed.
void multiply_rows(const float* matrix, std::span<const float> x, std::span<float> result);

}  // namespace podling::cpu
