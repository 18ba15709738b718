// Distances between all pairs of rows.
#include "ops/indexing/indices.h"
#include "ops/linalg/matrix.h"
#include "ops/linalg/norm.h"
#include "ops/pointwise/floating.h"

namespace podling::ops {
namespace {

constexpr Traits kOrder{.layout = Traits::kContiguous, .constant_if = is_special_order};

// [..., row of a, row of b, feature].
Value differences(const Value& a, const Value& b) {
  matrix::require_matrices({a, b});
  require_float(a);
  return unsqueeze(a, a.rank() - 1) - unsqueeze(b, b.rank() - 2);
}

Value distances(const Value& a, const Value& b, const Scalar& p) {
  const Value gaps = differences(a, b);
  const int64_t feature = gaps.rank() - 1;
  if (gaps.size(feature) == 0) return sum(gaps, {feature});
  return squeeze(vector_norm(gaps, p, {feature}), feature);
}

// The derivative of a p-norm by each element.
Value slopes(const Value& gaps, const Value& norm, const Scalar& p) {
  if (p.is(0)) return full_like(gaps, 0);
  if (p.is(2)) return select(norm == 0, 0, gaps / norm);
  Value sign = signum(gaps);
  if (p.is(1)) return sign;
  if (p.is(kInf)) return select(abs(gaps) == norm, sign, 0);
  return select((norm == 0) | (gaps == 0), 0,
                sign * pow(abs(gaps) / norm, p.cast(gaps.dtype()) - 1));
}

Value gradient_of_first(const Value& grad, const Value& a, const Value& b, const Scalar& p,
                        const Value& norms) {
  const Value gaps = differences(a, b);
  const Value terms =
      unsqueeze(grad, grad.rank()) * slopes(gaps, unsqueeze(norms, norms.rank()), p);
  return sum(terms, {gaps.rank() - 2});
}

LOWER("_cdist_forward", kOrder)(Value a, Value b, Scalar p) { return distances(a, b, p); };

LOWER("_cdist_backward", kOrder)(Value grad, Value a, Value b, Scalar p, Value norms) {
  if (grad.numel() == 0 || a.numel() == 0) return full_like(a, 0);
  return gradient_of_first(grad, a, b, p, norms);
};

// Where pdist lists the pair of rows i and j. The diagonal is past the end.
Value pair_positions(int64_t n) {
  const DType dtype = n * n > INT32_MAX / 2 ? kI64 : kI32;
  const Value i = iota({n, n}, 0, dtype);
  const Value j = iota({n, n}, 1, dtype);
  const Value first = minimum(i, j);
  const Value position = first * (2 * n - first - 1) / 2 + abs(i - j) - 1;
  return select(i == j, n * (n - 1) / 2, position);
}

LOWER("_pdist_forward", kOrder)(Value x, Scalar p) {
  return scatter(full(result_type().shape, 0, x.dtype()), {0}, {pair_positions(x.size(0))},
                 distances(x, x, p), overwrite);
};

LOWER("_pdist_backward", kOrder)(Value grad, Value x, Scalar p, Value norms) {
  const Value positions = pair_positions(x.size(0));
  const auto square = [&](const Value& list) {
    return gather(pad(list, 0, {0}, {1}), {0}, {positions});
  };
  return gradient_of_first(square(grad), x, x, p, square(norms));
};

}  // namespace
}  // namespace podling::ops
