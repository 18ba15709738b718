// The matrix exponential, by scaling and squaring.
#include "ops/core/lowering.h"
#include "ops/linalg/matrix.h"
#include "ops/pointwise/floating.h"

namespace podling::ops {
namespace {

using namespace matrix;  // NOLINT(google-build-using-namespace)

// Each squaring doubles the error, so the series is left as much of the norm as it can take.
constexpr double kLargestNorm = 2;

Value multiply(const Value& a, const Value& b) {
  const Ints batch = range(row_dim(a));
  return dot(a, b, {{column_dim(a)}, {row_dim(b)}, batch, batch}, Precision::kHighest);
}

Value taylor_series(const Value& a) {
  const int64_t terms = real_dtype(a.dtype()) == kF64 ? 24 : 16;
  const Value one = identity(a.shape(), a.dtype());
  return counted_loop(terms, {one}, [&](const Value& step, const Values& s) {
    return Values{one + multiply(a, s[0]) / convert(terms - step, a.dtype())};
  })[0];
}

LOWER("linalg_matrix_exp")(Wide a) {
  require_matrices({a});
  if (a.numel() == 0 || a.size(-1) == 1) return exp(a);
  const Value norm = max(sum(abs(a), {row_dim(a)}, kKeepDim), {column_dim(a)}, kKeepDim);
  // Halving is exact on every backend, and pow() is not.
  const auto too_large = [&](const Values& s) {
    return is_finite(norm) & (norm * s[0] > kLargestNorm);
  };
  const Value scale = while_loop(
      {full_like(norm, 1)}, [&](const Values& s) { return max(too_large(s), all_dims(a)); },
      [&](const Values& s) { return Values{select(too_large(s), s[0] * 0.5, s[0])}; })[0];
  const Value power = while_loop(
      {scale, taylor_series(a * convert(scale, a.dtype()))},
      [&](const Values& s) { return max(s[0] < 1, all_dims(a)); },
      [](const Values& s) {
        return Values{s[0] * 2, select(s[0] < 1, multiply(s[1], s[1]), s[1])};
      })[1];
  return select(is_finite(norm), power, kNaN);
};

}  // namespace
}  // namespace podling::ops
