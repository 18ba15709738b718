// Fourier transforms, and the matrix algorithms that XLA has built in.
#pragma once

#include "hlo/ops/ops.h"

namespace podling::hlo {

constexpr int64_t kMostFftDims = 3;

// Over the last `rank` dimensions. An inverse transform divides by the length.
Value fft(const Value& x, int64_t rank, bool inverse);
// The first n / 2 + 1 frequencies of the last dimension.
Value real_fft(const Value& x);
Value inverse_real_fft(const Value& x, int64_t length);

// Reads the lower triangle and defines only that of the result. A failure gives NaN.
Value cholesky(const Value& a);

struct Triangle {
  bool upper = false;
  bool unit_diagonal = false;
};

// The x for which a x = b. Both have the same batch dimensions.
Value triangular_solve(const Value& a, const Value& b, Triangle triangle);

}  // namespace podling::hlo
