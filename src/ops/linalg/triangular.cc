// Triangular systems, and Cholesky's factorization.
#include "ops/core/lowering.h"
#include "ops/linalg/matrix.h"

namespace podling::ops {
namespace {

using namespace matrix;  // NOLINT(google-build-using-namespace)

LOWER("linalg_solve_triangular")(Value a, Value b, bool upper, bool left, bool unit_diagonal) {
  if (left) return solve_triangular(a, b, {upper, unit_diagonal});
  return transposed(solve_triangular(transposed(a), transposed(b), {!upper, unit_diagonal}));
};

LOWER("triangular_solve")(Value b, Value a, bool upper, bool transpose, bool unit_diagonal) {
  const Value x =
      solve_triangular(transpose ? transposed(a) : a, b, {upper != transpose, unit_diagonal});
  return Values{x, broadcast_batch(a, b)};
};

// The lower factor and `info` of the matrices that are `wanted`. Like LAPACK, it stops at the
// first pivot that is not positive and leaves that on the diagonal.
Values factor_by_columns(const Value& a, const Value& wanted) {
  const auto active = [&](const Values& state) { return wanted & (state[1] == 0); };
  const Values state = while_loop(
      {a, full(resized(a, 1, 1), 0, kI32), scalar(0, kI32)},
      [&](const Values& s) { return (s[2] < a.size(-1)) & max(active(s), all_dims(a)); },
      [&](const Values& s) {
        const Value& l = s[0];
        const Value& j = s[2];
        const Value known = select(column_numbers(l) < j, l * conj(row(l, j)), 0);
        const Value rest = column(l, j) - sum(known, {column_dim(l)}, kKeepDim);
        const Value pivot = real(row(rest, j));
        const Value positive = pivot > 0;
        const Value root = convert(select(positive, sqrt(pivot), pivot), l.dtype());
        const Value next = select(row_numbers(l) == j, root, select(positive, rest / root, l));
        return Values{select(active(s) & (column_numbers(l) == j), next, l),
                      select(active(s) & ~positive, j + 1, s[1]), j + 1};
      });
  return {state[0], state[1]};
}

Values factor(const Value& a) {
  if (a.numel() == 0) return {a, full(batch_shape(a), 0, kI32)};
  if (a.size(-1) <= kLargestUnblocked) return factor_by_columns(a, scalar(true, kBool));
  // XLA does not say where it failed, so a matrix that fails is factored again.
  const Value blocked = cholesky(a);
  const Value failed = ~min(real(diagonal(blocked)) > 0, {column_dim(a)}, kKeepDim);
  const Values again = factor_by_columns(a, failed);
  return {select(failed, again[0], blocked), again[1]};
}

LOWER("linalg_cholesky_ex")(Value a, bool upper, bool check_errors) {
  require_matrices({a});
  require(!check_errors, "check_errors=True raises at the call");
  const Values factored = factor(upper ? adjoint(a) : a);
  const Value l = lower_triangle(factored[0]);
  return Values{upper ? adjoint(l) : l, factored[1]};
};

Value solve_factored(const Value& b, const Value& factor, bool upper) {
  const Value l = upper ? adjoint(factor) : factor;
  return solve_triangular(adjoint(l), solve_triangular(l, b, {}), {.upper = true});
}

LOWER_AS(solve_factored, "_cholesky_solve_helper");

LOWER("cholesky_inverse")(Value factor, bool upper) {
  require_matrices({factor});
  assert_all(diagonal(factor) != 0, {DeviceAssert::kRuntimeError,
                                     "a diagonal element is zero, so the matrix is singular"});
  const Value inverse = solve_factored(identity(factor.shape(), factor.dtype()), factor, upper);
  return (inverse + adjoint(inverse)) * 0.5;  // exactly Hermitian, as LAPACK's is
};

}  // namespace
}  // namespace podling::ops
